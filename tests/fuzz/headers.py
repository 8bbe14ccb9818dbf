"""A checkpoint's header, and what a head node and a node's mirror make of it. An input is the header's JSON."""

import asyncio
import json
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from infercore.cluster.errors import NodeError
from infercore.cluster.weights.mirror import Mirror
from infercore.contract import InfercoreError, ModelError
from infercore.models.folder import FolderSource
from infercore.models.headers import PREFIX_BYTES, header_length, parse_header
from infercore.models.source import CONFIG, WEIGHTS
from infercore.models.tensors import TensorReader

BODY = bytes(range(256))
WORDS = [
    *('"dtype":', '"shape":', '"data_offsets":', '"__metadata__":', '"F32"', '"BF16"', '"F64"', '"U32"', '"F4"'),
    *("[]", "{}", "[0,0]", "0,", "null", "true", "-1", "1e3", "NaN", "\\ud800", "\\u0000", "../", str(2**61)),
]


def seeds():
    first = {"dtype": "F32", "shape": [2, 3], "data_offsets": [0, 24]}
    for dtype, shape, size in (("BF16", [116], 232), ("U32", [], 4), ("F16", [0, 2**20], 0)):
        second = {"dtype": dtype, "shape": shape, "data_offsets": [24, 24 + size]}
        yield json.dumps({"__metadata__": {"format": "pt"}, "a": first, "b": second}).encode()
        yield json.dumps({"b": second}, separators=(",", ":")).encode()


class Origin:
    def __init__(self, content):
        self._content = content

    async def read(self, file, start, length):
        if len(data := self._content[start : start + length]) != length:
            raise NodeError("That is not a piece of the model.")
        return data


def check(data):
    with suppress(ModelError):
        assert 0 < header_length(WEIGHTS, data[:PREFIX_BYTES]) <= 2**25
    try:
        entries = parse_header(WEIGHTS, data)
    except ModelError:
        return
    content = len(data).to_bytes(PREFIX_BYTES, "little") + data + BODY
    with TemporaryDirectory() as scratch:
        Path(scratch, CONFIG).write_text("{}")
        Path(scratch, WEIGHTS).write_bytes(content)
        with suppress(ModelError):
            assert FolderSource(Path(scratch)).fingerprint
        mirror = Mirror(Path(scratch), "model", "0", b"{}")
        try:
            asyncio.run(_fetch(mirror, Origin(content)))
        except InfercoreError:
            return
        reader = TensorReader(FolderSource(mirror.folder))
        for name, entry in entries.items():
            with suppress(ModelError):
                tensor = reader.tensor(name).take()
                assert (tensor.shape, tensor.tobytes()) == (entry.shape, content[entry.start :][: entry.size])


async def _fetch(mirror, origin):
    await mirror.fetch(await mirror.open({}, origin, origin), origin, lambda *_: None)
