"""The names that a pool offers. A request's name is only ever compared with these, and is never opened itself."""

import asyncio
import logging
from collections.abc import Iterable
from dataclasses import fields

from infercore.contract import ConfigError
from infercore.llm.asynchronous import AsyncLLM
from infercore.llm.options import Options
from infercore.llm.pool.member import Member
from infercore.models.inventory import local_names
from infercore.plugins import Registry
from infercore.plugins.registry import describe

logger = logging.getLogger(__name__)


class Catalog:
    """`named` are the models that the operator gave. With `on_demand`, those on this machine follow them."""

    def __init__(self, first: Member | None, options: Options, keep_alive: float, *, on_demand: bool) -> None:
        self.named = [first] if first else []
        self.on_demand = on_demand
        self._options, self._keep_alive = options, keep_alive
        self._found: dict[str, Member] = {}
        self._scan: asyncio.Task[None] | None = None

    @property
    def members(self) -> list[Member]:
        """Those that are known so far."""
        taken = {_key(name) for each in self.named for name in (each.name, each.model or "")}
        return [*self.named, *(each for name, each in self._found.items() if _key(name) not in taken)]

    def add(self, name: str, model: str) -> None:
        if any(_key(name) in (_key(each.name), _key(each.model or "")) for each in self.named):
            raise ConfigError(f"Two models are called {name!r}. Give one a name of its own, as --add-model NAME=MODEL.")
        self.named.append(self._member(name, model))

    async def find(self, name: str) -> Member | None:
        if (member := _called(name, self.members)) is None:
            await self.refresh()
        return member or _called(name, self.members)

    async def refresh(self) -> None:
        """Look for models that have come or gone. Those who ask at once share one search."""
        if self.on_demand:
            if self._scan is None or self._scan.done():
                self._scan = asyncio.create_task(self._search())
            await asyncio.shield(self._scan)

    async def _search(self) -> None:
        formats = (self._options.registry or Registry.installed()).checkpoint_formats.values()
        names = await asyncio.to_thread(local_names, formats)
        for name in names:
            if name not in self._found and await asyncio.to_thread(_opens, member := self._member(name, name)):
                self._found[name] = member
        for name in self._found.keys() - set(names):
            if not ((gone := self._found[name]).memory or gone.leases or gone.change):
                del self._found[name]

    def _member(self, name: str, model: str) -> Member:
        llm = AsyncLLM(model, **{each.name: getattr(self._options, each.name) for each in fields(Options)})
        return Member(name=name, model=model, llm=llm, options=self._options, usual_keep_alive=self._keep_alive)


def _opens(member: Member) -> bool:
    try:
        member.open()
    except Exception as error:  # the cache is shared, and holds all manner of things
        logger.debug("%s is not offered. %s", member.name, describe(error))
    return member.card is not None


def _called(name: str, members: Iterable[Member]) -> Member | None:
    key = _key(name)
    fitting = [each for each in members if key in (_key(each.name), _key(each.model or ""))]
    return min(fitting, key=lambda each: each.name != name, default=None)


def _key(name: str) -> str:
    """Ollama's clients write a name in several ways."""
    return name.lower().removeprefix("ollama:").removeprefix("hf.co/").removesuffix(":latest")
