"""A short cut from a stream to its socket.

Through ASGI, a chunk passes each middleware and then the HTTP library's state machine, none of which acts on it. That
costs more than all else that the host does for a token.
"""

from collections.abc import Callable
from typing import Any

from starlette.types import Scope

from infercore.server.access_log import SERVER_SEND


def chunk_writer(scope: Scope) -> Callable[[bytes], bool]:
    """Return what writes a chunk, which is not empty, of a response that has begun with no content length.

    It returns False where ASGI's `send` must do that: for a client that is slow, gone or older than HTTP/1.1, and
    unless uvicorn calls the app directly.
    """
    cycle: Any = getattr(scope.get(SERVER_SEND), "__self__", None)
    is_uvicorn = type(cycle).__module__.startswith("uvicorn.")
    is_known = is_uvicorn and all(hasattr(cycle, name) for name in ("transport", "flow", "disconnected"))
    if not is_known or scope["http_version"] != "1.1":
        return lambda _: False
    flow, transport = cycle.flow, cycle.transport

    def write(body: bytes) -> bool:
        if flow.write_paused or cycle.disconnected:
            return False
        transport.write(b"%x\r\n%b\r\n" % (len(body), body))
        return True

    return write
