"""What Triton calls. Tensors are copied through numpy, since DLPack between Triton and torch has crashed."""

import asyncio
import json
import logging
import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

import numpy as np

from infercore import InfercoreError
from infercore.contract import Array
from infercore_triton.hosted.fauxpilot import Completer
from infercore_triton.hosted.stage import Host
from infercore_triton.messages import REPLY, REQUEST

_Result = TypeVar("_Result")


class _Model:
    """Its event loop has a thread of its own, so that it also runs between Triton's calls."""

    def initialize(self, arguments: dict[str, str]) -> None:
        logging.basicConfig(format="infercore: %(message)s")
        logging.getLogger("infercore").setLevel(logging.INFO)
        listed = json.loads(arguments["model_config"]).get("parameters", {})
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        self._wait(self._open({name: value["string_value"] for name, value in listed.items()}))

    def execute(self, requests: list[Any]) -> list[Any]:
        return [self._respond(request) for request in requests]

    def finalize(self) -> None:
        self._wait(self._close())

    async def _open(self, parameters: dict[str, str]) -> None:
        raise NotImplementedError

    async def _answer(self, inputs: dict[str, Array], request: Any) -> dict[str, Array]:
        raise NotImplementedError

    async def _close(self) -> None:
        raise NotImplementedError

    def _respond(self, request: Any) -> Any:
        import triton_python_backend_utils as backend  # which exists only inside the server

        inputs = {tensor.name(): np.array(tensor.as_numpy()) for tensor in request.inputs()}
        try:
            outputs = self._wait(self._answer(inputs, request))
        except InfercoreError as error:
            code = backend.TritonError.INVALID_ARG if isinstance(error, ValueError) else backend.TritonError.INTERNAL
            return backend.InferenceResponse(error=backend.TritonError(str(error), code))
        return backend.InferenceResponse([backend.Tensor(name, np.array(array)) for name, array in outputs.items()])

    def _wait(self, work: Coroutine[Any, Any, _Result]) -> _Result:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()


class StageModel(_Model):
    """A range of layers, for infercore's triton engine."""

    async def _open(self, parameters: dict[str, str]) -> None:
        self._host = Host(parameters)

    async def _answer(self, inputs: dict[str, Array], request: Any) -> dict[str, Array]:
        return {REPLY: await self._host.answer(inputs[REQUEST], request.is_cancelled)}

    async def _close(self) -> None:
        await self._host.close()


class FauxPilotModel(_Model):
    """A whole model, with the tensors that FauxPilot's proxy sends."""

    async def _open(self, parameters: dict[str, str]) -> None:
        self._completer = await Completer.load(parameters)

    async def _answer(self, inputs: dict[str, Array], request: Any) -> dict[str, Array]:
        return await self._completer.answer(inputs, request.is_cancelled)

    async def _close(self) -> None:
        await self._completer.close()
