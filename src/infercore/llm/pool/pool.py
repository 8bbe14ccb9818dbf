"""`Pool`: what a server holds."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from infercore.contract import UnavailableError
from infercore.engine import machine
from infercore.llm.asynchronous import AsyncLLM, loaded_model, prepare, settings_of
from infercore.llm.pool import policy
from infercore.llm.pool.catalog import Catalog
from infercore.llm.pool.ledger import Ledger
from infercore.llm.pool.member import Member, Survey
from infercore.models.pooler import Task

KEEP_ALIVE_S = 300

_STARTING = "The server is fetching its models."


class Pool:
    """`llm` is the first model. With no other, it is all that the pool has, and is loaded just as it would be alone.

    Args:
        name: The first model's, if that is not its id.
        added: The name and the model of each further one.
        on_demand: Offer every model on this machine too. The first is then left out, if nothing names or shapes it.
        keep_alive: The seconds for which an idle model stays, other than the first.
    """

    def __init__(
        self,
        llm: AsyncLLM,
        name: str | None = None,
        added: Sequence[tuple[str, str]] = (),
        *,
        on_demand: bool = False,
        keep_alive: float = KEEP_ALIVE_S,
    ) -> None:
        model, options, self._meter = settings_of(llm)
        others = options.for_another_model()
        self.llm, self.is_shared = llm, bool(added or on_demand)
        self.first: Member | None = None
        if model or name or not on_demand or replace(options, peers=tuple(options.peers)) != others:
            stays = not self.is_shared or options.has_nodes or options.split is not None
            self.first = Member(
                name=name or model or "", model=model, llm=llm, options=options, is_first=True, is_pinned=stays
            )
        self._catalog = Catalog(self.first, others, keep_alive, on_demand=on_demand)
        for each in added:
            self._catalog.add(*each)
        self._ledger = Ledger(others.device_config.memory, self._meter, options.max_sequences + options.max_queue)
        self._is_sized, self._has_started = not self.is_shared, False

    async def __aenter__(self) -> "Pool":
        await self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._ledger.close()
        await self.llm.close()

    async def start(self) -> None:
        """Download the models that were named, and load the first. It is safe to call again."""
        first, survey = self.first, None
        if not self._is_sized:
            survey = await first.survey(may_download=True) if first and not first.is_pinned else None
            await self._divide_memory(survey)
            self._is_sized = True
        if first and first.is_pinned:
            await self.llm.start()
            first.loads, first.model = 1, self.llm.model_id
        elif first and not self._has_started:
            await self._ledger.acquire(first, survey)
            self._ledger.release(first, None)
        self._has_started = True

    @property
    def waiting_for(self) -> str | None:
        """Why the server is not ready. A first model that has merely been evicted is no reason."""
        if self.first and self.first.is_pinned:
            return self.llm.waiting_for
        return None if self._has_started else self.llm.waiting_for if self._is_sized else _STARTING

    @property
    def members(self) -> list[Member]:
        if self.first and not self.first.name and (loaded := loaded_model(self.llm)):
            self.first.name = self.first.model = loaded.model_id
        return self._catalog.members

    async def offered(self) -> list[Member]:
        """Return those that can be asked for, with any that have just come to this machine."""
        self._check_sized()
        await self._catalog.refresh()
        return [each for each in self.members if each.current_card()]

    async def find(self, name: str) -> Member | None:
        self._check_sized()
        return await self._catalog.find(name)

    async def default(self, task: Task) -> Member | None:
        """Return the one for a request that names none: the first if it can, or the latest used, or the smallest."""
        if self.first and (card := self.first.current_card()) and card.task == task:
            return self.first
        if self.first and self.first.is_pinned and task == "generate":  # it may still be waiting for its nodes
            return self.first
        able = [(each, card) for each in await self.offered() if (card := each.card) and card.task == task]
        return min(able, key=lambda each: (-each[0].last_asked, each[1].size), default=(self.first,))[0]

    async def acquire(self, member: Member) -> None:
        """Return once it is loaded. It is not evicted until `release`."""
        self._check_sized()
        member.requests += 1
        if member.is_pinned:
            member.leases += 1
        else:
            await self._ledger.acquire(member)

    def release(self, member: Member, keep_alive: float | None = None) -> None:
        if member.is_pinned:
            member.leases -= 1
        else:
            self._ledger.release(member, keep_alive)

    async def unload(self, member: Member) -> None:
        if not member.is_pinned:
            await self._ledger.unload(member)

    def status(self) -> dict[str, Any]:
        """The stages are the first model's, or else the latest used chat model's. The counts are of all models."""
        members = self.members
        loaded = [each for each in members if each.is_loaded]
        chatting = [each for each in loaded if each.known_card().task == "generate"]
        shown = self.first or max(chatting, key=lambda each: each.last_asked, default=None)
        status = (shown.llm if shown else self.llm).status() | {"models": [each.status() for each in members]}
        if not self.is_shared:
            return status
        for other in (each.llm.status() for each in loaded if each is not shown):
            status |= {name: status[name] + other[name] for name in ("running", "waiting")}
        if shown and shown.is_loaded and not shown.is_pinned:  # the process's memory is not its alone
            (node,), (stage,) = status["nodes"], status["stages"]
            node["memory_bytes"], stage["memory_bytes"] = self._ledger.budget, shown.memory
        elif not (shown and shown.is_pinned) and self.waiting_for is None:
            status |= {"model": shown and shown.model, "state": "serving", "replicas": [], "nodes": []}
        memory = {"budget_bytes": self._ledger.budget, "used_bytes": sum(each.memory for each in members)}
        return status | {"waiting_for": self.waiting_for, "pool": memory}

    async def _divide_memory(self, first: Survey | None) -> None:
        """A model that cannot be fetched is reported, and does not keep the others from being served."""
        ledger, needs = self._ledger, []
        if first is not None:
            ledger.budget_after(first)
        for member in (each for each in self._catalog.named if not each.is_first):
            try:
                survey = await member.survey(may_download=True)
                needs.append(survey.need.grant(ledger.budget_after(survey)))
            except Exception as error:
                member.note_fault(error)
        await self._catalog.refresh()
        is_open_ended, options = self._catalog.on_demand, settings_of(self.llm)[1]
        if first is not None and not is_open_ended:
            usual = first.need.grant(budget := ledger.budget_after(first))
            left = (budget - usual - sum(needs)) // (2 if options.memory is None else 1)  # other programs keep half
            ledger.spare = max(min(left, first.need.most - usual), 0)
        elif self.first and self.first.is_pinned and options.launcher is None:
            whole = machine.free_memory() if ledger.budget is None else ledger.budget
            ledger.budget = policy.lent_memory(needs, whole, is_open_ended=is_open_ended)
            prepare(self.llm, whole - ledger.budget, self._meter)

    def _check_sized(self) -> None:
        if not self._is_sized:
            raise UnavailableError(_STARTING)
