"""One model on a Triton server, through NVIDIA's gRPC client. Every failure becomes an error for the user."""

import asyncio
import re
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import grpc
from tritonclient.grpc import InferInput
from tritonclient.grpc.aio import InferenceServerClient
from tritonclient.utils import InferenceServerException, np_to_triton_dtype, triton_to_np_dtype

from infercore import ConfigError, EngineError, UnavailableError
from infercore.contract import Array

_Result = TypeVar("_Result")

# A call may rightly take minutes, and Triton hangs up on frequent pings. So a slow call is checked on by other calls.
_CHECK_EVERY_S, _PATIENCE_S = 2, 8
_CHANNEL = [
    ("grpc.max_send_message_length", 2**31 - 1),
    ("grpc.max_receive_message_length", 2**31 - 1),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_http_proxy", 0),
]
_AWAY = ("UNAVAILABLE", "DEADLINE_EXCEEDED", "CANCELLED", "NOT_FOUND")
_URL = re.compile(r"(\[[0-9A-Fa-f:.]+\]|[\w.-]+):\d{1,5}", re.ASCII)


@dataclass(frozen=True)
class Input:
    dtype: Any
    rank: int
    is_optional: bool


@dataclass(frozen=True, kw_only=True)
class Signature:
    """What a model declares. One that `is_decoupled` may answer a request many times."""

    inputs: Mapping[str, Input]
    outputs: frozenset[str]
    is_decoupled: bool
    parameters: Mapping[str, str]


class Server:
    """`model` may be left out where the server has only one."""

    def __init__(self, url: str, model: str | None) -> None:
        if not _URL.fullmatch(url):
            raise ConfigError(f"The triton engine needs --engine-option url=HOST:PORT, its gRPC port, not {url!r}.")
        self.url, self._model = url, model
        self._client = InferenceServerClient(url, channel_args=_CHANNEL)

    def __str__(self) -> str:
        return f"{self._model} on {self.url}"

    async def close(self) -> None:
        await self._client.close()

    async def signature(self) -> Signature:
        index = await self._call(self._client.get_model_repository_index(client_timeout=_PATIENCE_S))
        names = sorted({model.name for model in index.models})
        if self._model is None and len(names) == 1:
            (self._model,) = names
        if self._model not in names:
            listed = _plain(", ".join(names)) or "none"
            raise ConfigError(
                f"Name one of the models on {self.url} with --engine-option model=NAME. It has: {listed}."
            )
        metadata = await self._call(self._client.get_model_metadata(self._model, client_timeout=_PATIENCE_S))
        config = (await self._call(self._client.get_model_config(self._model, client_timeout=_PATIENCE_S))).config
        optional = {each.name for each in config.input if each.optional}
        return Signature(
            inputs={
                each.name: Input(triton_to_np_dtype(each.datatype), len(each.shape), each.name in optional)
                for each in metadata.inputs
            },
            outputs=frozenset(each.name for each in metadata.outputs),
            is_decoupled=config.model_transaction_policy.decoupled,
            parameters={name: value.string_value for name, value in config.parameters.items()},
        )

    async def infer(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        return self._arrays(await self._call(self._client.infer(self._model, _tensors(arrays))))

    async def stream(self, arrays: Mapping[str, Array]) -> AsyncGenerator[dict[str, Array], None]:
        """Yield each result of one request to a decoupled model. Closing this cancels the request."""

        async def request() -> AsyncIterator[dict[str, Any]]:
            yield {"model_name": self._model, "inputs": _tensors(arrays)}

        replies = self._client.stream_infer(request())
        try:
            while reply := await self._call(anext(replies, None)):
                result, error = reply
                if error is not None:  # it has no status, so ask whether the model is going away
                    if not await self._call(self._client.is_model_ready(self._model, client_timeout=_PATIENCE_S)):
                        raise self._explained("UNAVAILABLE", error.message())
                    raise EngineError(f"{self} failed: {_plain(error.message())}")
                yield self._arrays(result)
        finally:
            replies.cancel()

    def _arrays(self, result: Any) -> dict[str, Array]:
        try:
            return {output.name: result.as_numpy(output.name) for output in result.get_response().outputs}
        except ValueError:
            raise EngineError(f"{self} sent a tensor with no data. Install 'numpy<2' in Triton's Python.") from None

    async def _call(self, work: Awaitable[_Result]) -> _Result:
        call = asyncio.ensure_future(work)
        try:
            while not (await asyncio.wait([call], timeout=_CHECK_EVERY_S))[0]:
                await self._client.is_server_live(client_timeout=_PATIENCE_S)
            return call.result()
        except InferenceServerException as error:
            raise self._explained(str(error.status()), error.message()) from None
        except grpc.aio.AioRpcError as error:
            raise self._explained(error.code().name, error.details()) from None
        finally:
            call.cancel()

    def _explained(self, status: str, details: str | None) -> Exception:
        if status.endswith(_AWAY):
            return UnavailableError(f"The Triton server at {self.url} is not available: {_plain(details)}")
        if status.endswith("UNIMPLEMENTED"):
            return ConfigError(f"{self.url} is not the gRPC port of a Triton server.")
        return EngineError(f"{self} failed: {_plain(details)}")


def _tensors(arrays: Mapping[str, Array]) -> list[Any]:
    return [
        InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)
        for name, array in arrays.items()
    ]


def _plain(text: str | None) -> str:
    return "".join(character if character.isprintable() else " " for character in (text or "")[:600]).strip()
