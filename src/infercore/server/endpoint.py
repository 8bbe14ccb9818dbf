"""The life of one request: its body is read and counted, its model leased, and its reply sent unless it hangs up."""

import time
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, replace
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from infercore.server.access_log import IGNORED
from infercore.server.bodies import Body, Wanted, parse
from infercore.server.encoding import send_json
from infercore.server.ignored import Ignored
from infercore.server.json_body import parse_json, read_body
from infercore.server.ledger import Claim, Ledger
from infercore.server.replies import Reply, unless_hung_up
from infercore.server.routes import Operation, Service


@dataclass(frozen=True)
class Endpoint:
    """The ASGI app of one operation."""

    operation: Operation
    service: Service
    ledger: Ledger
    is_strict: bool

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with Claim(self.ledger) as claim, ExitStack() as lease:
            if (kind := self.operation.body) is None:
                # With no way to read a body, past the limits.
                reply: Any = await self.operation.answer(self.service, Request(scope))
            else:
                raw = await read_body(Request(scope, receive), claim, self.service.lane)
                reply = await unless_hung_up(self._answer(kind, raw, scope, claim, lease), receive)
            if isinstance(reply, Response):
                with reply.counted_in(claim) if isinstance(reply, Reply) else nullcontext():
                    await reply(scope, receive, send)
            elif reply is not None:
                await send_json(reply, send)

    async def _answer(self, kind: type[Body], raw: bytearray, scope: Scope, claim: Claim, lease: ExitStack) -> object:
        scope[IGNORED] = ignored = Ignored(is_strict=self.is_strict)
        fields = scope["path_params"]
        body = await self.service.lane.run(
            lambda text: parse(kind, parse_json(text, "The body") | fields, ignored), raw
        )
        service = replace(self.service, hold=claim.add)
        if (wanted := body.wanted_model()) is not None:
            service = await _with_model(service, body.model, wanted, lease)
        return await self.operation.answer(service, body)


async def _with_model(service: Service, name: str | None, wanted: Wanted, lease: ExitStack) -> Service:
    """With only one model, it is for the route to check the name."""
    pool, started = service.pool, time.perf_counter()
    member = await service.member(name, wanted.task) if pool.is_shared else pool.members[0]
    await pool.acquire(member)
    lease.callback(pool.release, member, wanted.keep_alive)
    if not pool.is_shared:
        return service
    waited = time.perf_counter() - started
    return replace(service, llm=member.llm, served_name=name or member.name, aliases=(), load_seconds=waited)
