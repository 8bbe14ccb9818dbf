"""Takes the bytes of images and files out of a body.

No model here reads them, but an agent sends its old screenshots again with every turn. A few would put its
conversation over the limit on a body for good.
"""

import re

_DATA = re.compile(rb'"(?:data|url|image_url|file_data)": ?"(?=(?:data:[\w/+.-]{1,100};base64,)?[A-Za-z0-9+/]{1024})')


def without_media(raw: bytes | bytearray, most: int) -> bytearray:
    """Return JSON with its base64 strings cut short. Once `most` bytes have been kept, the rest is not searched."""
    kept, start = bytearray(), 0
    while found := _DATA.search(raw, start, start + most - len(kept)):
        end = raw.find(b'"', found.end())
        if end < 0 or raw[end - 1] == ord("\\"):  # it only begins like base64
            break
        kept += raw[start : found.end()] + b"..."
        start = end
    kept += memoryview(raw)[start:]
    return kept
