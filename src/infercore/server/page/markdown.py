"""`POST /page/markdown`, which is the page's own route and no part of the API."""

import asyncio
import json
import subprocess
import sys
import weakref
from contextlib import suppress
from functools import partial
from pathlib import Path

from pydantic import Field
from starlette.responses import Response

import infercore
from infercore.contract.params import CONTROLS
from infercore.frontend.offload import Lane
from infercore.server.bodies import Body
from infercore.server.errors import HttpError
from infercore.server.routes import Operation, Service

MAX_CHARACTERS = 2**19
PATIENCE_S = 10


class MarkdownRequest(Body):
    lacking = CONTROLS

    text: str = Field(max_length=MAX_CHARACTERS)

    def wanted_model(self) -> None:
        return None


class Renderer:
    """Parsers and lexers hold the GIL, on some texts for minutes, which would stop every stream.

    So they run in a process of their own. It starts with the first text, and ends itself if one takes too long.
    """

    def __init__(self) -> None:
        self._lane = Lane()
        self._process: subprocess.Popen[bytes] | None = None

    @property
    def operation(self) -> Operation:
        return Operation("POST", "/page/markdown", "Markdown as elements", self._answer, dict, MarkdownRequest)

    async def _answer(self, _: Service, body: MarkdownRequest) -> Response:
        tree = await self._lane.take(partial(asyncio.to_thread, self._render, body.text))
        if not tree.endswith(b"\n"):
            raise HttpError(422, f"This text could not be formatted within the limit of {PATIENCE_S} s.", "text")
        return Response(tree, media_type="application/json")

    def _render(self, text: str) -> bytes:
        process = self._process if self._process and self._process.poll() is None else self._start()
        assert process.stdin
        assert process.stdout
        with suppress(BrokenPipeError):
            process.stdin.write(f"{json.dumps(text)}\n".encode())
            process.stdin.flush()
        if not (tree := process.stdout.readline()).endswith(b"\n"):
            self._stop()
        return tree

    def _start(self) -> "subprocess.Popen[bytes]":
        self._process = process = subprocess.Popen(
            [sys.executable, "-m", "infercore.markdown", str(PATIENCE_S)],
            cwd=Path(infercore.__file__).parents[1],  # -m imports from there, so it must not be the user's folder
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,  # a traceback could quote the text
        )
        self._stop = weakref.finalize(self, _stop, process)
        return process


def _stop(process: "subprocess.Popen[bytes]") -> None:
    with suppress(BrokenPipeError), process:
        process.kill()
