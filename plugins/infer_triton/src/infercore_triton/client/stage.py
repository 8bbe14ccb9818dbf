"""Holds a stage that is hosted in Triton."""

import asyncio
import math
import os
import secrets
import socket
from contextlib import suppress
from dataclasses import replace
from typing import Any

from infercore import (
    Batch,
    Capabilities,
    EngineConfig,
    EngineError,
    InfercoreError,
    Shard,
    StepResult,
    UnavailableError,
)
from infercore.contract import Array, Costs
from infercore_triton.client.server import Server
from infercore_triton.messages import ERRORS, REPLY, REQUEST, Message, batch_fields, read_dataclass, read_outputs

_RENEWALS_A_LEASE = 5
_FAREWELL_S = 2
_SHRINKAGE = 0.9  # a cache's size follows the free memory, which is never quite the same twice


class RemoteStage:
    """The host keeps the layers and their caches for as long as this renews its lease."""

    def __init__(self, server: Server, config: EngineConfig, fingerprint: str) -> None:
        self._server, self._holder = server, secrets.token_hex(16)
        options = {name: getattr(config, name) for name in ("dtype", "quantize", "max_context", "max_sequences")}
        self._job: dict[str, Any] = {
            "fingerprint": fingerprint,
            "options": options,
            "snapshots": config.snapshots,
            "process": f"{socket.gethostname()} {os.getpid()}",
        }
        self._loss: str | None = None
        self._may_hold = False
        self._first: Capabilities | None = None
        self._renewing: asyncio.Task[None] | None = None

    async def estimate(self) -> Costs:
        return read_dataclass(Costs, (await self._ask("estimate", **self._job)).fields)

    async def open(self, shard: Shard) -> Capabilities:
        """Load the shard, with every cache empty."""
        self._may_hold = True
        reply = (await self._ask("open", **self._job, layers=[shard.start_layer, shard.end_layer])).fields
        able = read_dataclass(Capabilities, reply["capabilities"])
        self._first = self._first or able  # the scheduler goes on counting by these
        if not _holds_as_much(able, self._first):
            raise EngineError(f"{self._server} has come back with a smaller cache. Start infercore again to use it.")
        self._loss = None
        self._renewing = self._renewing or asyncio.create_task(self._renew(reply["lease_seconds"] / _RENEWALS_A_LEASE))
        device = f"{able.device or 'a device'} of {self._server}"
        return replace(able, device=device, reads_checkpoint=True, cache_format=None)  # its cache stays on the server

    async def step(self, batch: Batch) -> StepResult:
        if self._loss is not None:
            if batch.rows:  # they count on caches, and the runtime must first hear that those are gone
                raise UnavailableError(self._loss)
            await self.open(batch.shard)
        reply = await self._ask("step", batch.hidden, **batch_fields(batch))
        return StepResult(reply.array, read_outputs(reply.fields["outputs"]))

    async def infer_tensor(self, request_id: str, input_data: Array) -> Array:
        result = (await self._ask("infer_tensor", input_data, request_id=request_id)).array
        assert result is not None
        return result

    async def release(self, request_id: str) -> None:
        await self._ask("release", request_id=request_id)

    async def close(self) -> None:
        if self._renewing is not None:
            self._renewing.cancel()
            await asyncio.wait([self._renewing])
        if self._may_hold:
            with suppress(InfercoreError, asyncio.TimeoutError):  # then the lease will run out
                await asyncio.wait_for(self._ask("close"), _FAREWELL_S)

    async def _renew(self, seconds: float) -> None:
        while True:
            await asyncio.sleep(seconds)
            with suppress(InfercoreError):  # the next step will find out whether the lease is lost
                await self._exchange(Message({"call": "renew", "holder": self._holder}))

    async def _ask(self, call: str, array: Array | None = None, **fields: Any) -> Message:
        try:
            return await self._exchange(Message({"call": call, "holder": self._holder, **fields}, array))
        except UnavailableError as error:
            self._loss = str(error)
            raise

    async def _exchange(self, message: Message) -> Message:
        reply = Message.unpack((await self._server.infer({REQUEST: message.pack()}))[REPLY])
        if "error" in reply.fields:
            raise ERRORS.get(reply.fields["error"], EngineError)(f"{self._server}: {reply.fields['message']}")
        return reply


def _holds_as_much(now: Capabilities, first: Capabilities) -> bool:
    """Whether a scheduler that counts by `first` stays within the cache that there is `now`."""

    def sizes(able: Capabilities) -> list[float]:
        return [able.kv_tokens or math.inf, *(pool.capacity for pool in able.cache.pools)]

    return (
        (now.max_sequences or math.inf) >= (first.max_sequences or math.inf)
        and len(now.cache.pools) == len(first.cache.pools)
        and all(new >= old * _SHRINKAGE for new, old in zip(sizes(now), sizes(first), strict=True))
    )
