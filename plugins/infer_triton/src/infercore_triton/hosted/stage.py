"""Hosts a range of layers for one client at a time, since one scheduler must account for the whole cache."""

import asyncio
import gc
import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from infercore import ConfigError, InferenceEngine, ModelError, Shard, UnavailableError
from infercore.contract import Array
from infercore.llm import EngineFactory
from infercore.models import Checkpoint
from infercore.plugins import Registry
from infercore_triton.messages import ERRORS, Message, output_fields, read_batch
from infercore_triton.parameters import read_layers, read_machine

logger = logging.getLogger("infercore.triton")

_CLIENT_OPTIONS = ("dtype", "quantize", "max_context", "max_sequences")


@dataclass
class _Lease:
    holder: str
    process: str
    shard: Shard
    engine: InferenceEngine


class Host:
    """Triton does not say when a client has gone. So a client holds a lease, and all is freed when that runs out."""

    def __init__(self, parameters: Mapping[str, str]) -> None:
        self._model, self._machine = parameters["model"], read_machine(parameters)
        factory = EngineFactory(self._model, **self._machine)  # so that a mistake shows as Triton starts
        self._whole = factory.whole
        self._processors = Registry.installed().logit_processors
        self._layers = read_layers(parameters["layers"], factory) if "layers" in parameters else None
        self._lease_seconds = float(parameters["lease_seconds"])
        self._lease: _Lease | None = None
        self._renewed = time.monotonic()
        self._turn = asyncio.Lock()
        self._watching = asyncio.create_task(self._watch())

    async def answer(self, request: Array, is_cancelled: Callable[[], bool]) -> Array:
        """An error is a reply too, so that the client learns its kind."""
        async with self._turn:
            holder = call = None
            try:
                message = Message.unpack(request)
                holder, call = message.fields["holder"], message.fields["call"]
                return (await self._obey(message)).pack()
            except Exception as error:
                kind = type(error).__name__
                return Message({"error": kind, "message": str(error) if kind in ERRORS else f"{kind}: {error}"}).pack()
            finally:
                if self._lease is not None and self._lease.holder == holder:
                    self._renewed = time.monotonic()
                    if call == "open" and is_cancelled():
                        await self._free("The client gave up while they loaded")

    async def close(self) -> None:
        self._watching.cancel()
        await self._free("Triton is stopping")

    async def _obey(self, message: Message) -> Message:
        fields, lease = message.fields, self._lease
        if lease is not None and lease.holder != fields["holder"]:
            own = [lease.shard.start_layer, lease.shard.end_layer]
            if fields.get("process") == lease.process and fields.get("layers", own) != own:
                raise ConfigError("It can be only one stage of a split. Export a model for each, with a node for each.")
            raise UnavailableError(
                f"Another client has it, until that closes or is silent for {self._lease_seconds:g} s."
            )
        if fields["call"] == "estimate":
            return Message(asdict(await self._factory(fields).estimate()))
        if fields["call"] == "open":
            return await self._open(fields)
        if lease is None:
            raise UnavailableError("It has lost this client's caches, as when the server is restarted.")
        match fields["call"]:
            case "step":
                result = await lease.engine.step(read_batch(message, lease.shard, self._processors))
                return Message({"outputs": output_fields(result.outputs)}, result.hidden)
            case "infer_tensor" if message.array is not None:
                return Message({}, await lease.engine.infer_tensor(fields["request_id"], lease.shard, message.array))
            case "release":
                await lease.engine.release(fields["request_id"])
            case "close":
                await self._free("The client has closed")
        return Message({})

    async def _open(self, fields: Mapping[str, Any]) -> Message:
        first, last = fields["layers"]
        if self._layers not in (None, (first, last)):
            raise ConfigError(
                f"It hosts layers {self._layers[0]} to {self._layers[1]}, not {first} to {last}. "
                "Give it those with --split, or export it without --layers."
            )
        await self._free("The client starts again")
        shard, factory = replace(self._whole, start_layer=first, end_layer=last), self._factory(fields)
        engine = factory.spec.create(replace(factory.config, snapshots=fields["snapshots"]))
        try:
            capabilities = replace(await engine.load(shard), logit_processors=tuple(self._processors))
        except BaseException:
            await engine.close()
            raise
        self._lease = _Lease(fields["holder"], fields["process"], shard, engine)
        logger.info("Layers %d to %d are loaded for a client.", first, last)
        return Message({"capabilities": asdict(capabilities), "lease_seconds": self._lease_seconds})

    def _factory(self, fields: Mapping[str, Any]) -> EngineFactory:
        factory = EngineFactory(
            self._model, **self._machine, **{name: fields["options"][name] for name in _CLIENT_OPTIONS}
        )
        assert isinstance(factory.model, Checkpoint)
        if (own := factory.model.fingerprint) != fields["fingerprint"]:
            raise ModelError(
                f"It has {self._model} at revision {own}, and the client has revision {fields['fingerprint']}. "
                "Give both the same id, or copies of one folder."
            )
        return factory

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(self._lease_seconds / 10)
            async with self._turn:
                if time.monotonic() - self._renewed > self._lease_seconds:
                    await self._free("The client has gone silent")

    async def _free(self, reason: str) -> None:
        if self._lease is not None:
            engine, self._lease = self._lease.engine, None
            await engine.close()
            del engine
            gc.collect()
            logger.info("%s. Its layers and caches are freed.", reason)
