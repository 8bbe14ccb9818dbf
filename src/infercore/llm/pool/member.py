"""One model of a pool, loaded or not."""

import asyncio
import logging
import math
import time
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

from infercore.contract import InfercoreError, ModelError, Tokenizer, UnavailableError
from infercore.llm.asynchronous import AsyncLLM, loaded_model
from infercore.llm.options import Options
from infercore.llm.placement import Placement, place
from infercore.llm.pool.policy import Need, need_of
from infercore.models.card import Card, card_of
from infercore.models.checkpoint import fetch_all
from infercore.models.hub import only_cached
from infercore.plugins.registry import describe
from infercore.plugins.survey import estimate, usable_memory

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Survey:
    """A model whose files are all there, with what it needs and the `usable` bytes of its device."""

    placement: Placement
    need: Need
    usable: int


@dataclass(eq=False, kw_only=True)
class Member:
    """The pool's own classes change it, on the event loop.

    Attributes:
        model: What to open. None is the default model.
        is_pinned: It stays loaded, outside the ledger.
        memory: Its share of the ledger, from before it loads until it has been freed.
        leases: The requests that it is answering, or that wait for it to load.
        is_draining: It takes no new lease, since its memory is wanted.
        change: Its loading or unloading, while that lasts.
        keep_alive: The seconds for which it stays when idle. After each unloading, they are the usual ones again.
        expires: The time at which it is unloaded if it stays idle.
        fault: Why it last failed to load.
    """

    name: str
    model: str | None
    llm: AsyncLLM
    options: Options
    is_first: bool = False
    is_pinned: bool = False
    card: Card | None = None
    memory: int = 0
    leases: int = 0
    last_asked: float = 0
    is_draining: bool = False
    change: asyncio.Task[None] | None = field(default=None, repr=False)
    timer: asyncio.TimerHandle | None = field(default=None, repr=False)
    usual_keep_alive: float = math.inf
    keep_alive: float = field(init=False)
    expires: float | None = None
    fault: str | None = None
    loads: int = 0
    requests: int = 0

    def __post_init__(self) -> None:
        self.keep_alive = self.usual_keep_alive

    @property
    def is_loaded(self) -> bool:
        return self.change is None and loaded_model(self.llm) is not None

    @property
    def state(self) -> str:
        if self.is_loaded:
            return "loaded"
        return "loading" if self.is_pinned or (self.change and self.leases) else "failed" if self.fault else "unloaded"

    def open(self, *, may_download: bool = False) -> Placement:
        """Check that all its files are on this machine, and note its `card`. This blocks."""
        with nullcontext() if may_download else only_cached():
            placement = place(self.model, self.options, may_be_shorter=not self.is_first)
            if placement.model.checkpoint and any(engine.reads_weights for engine in placement.engines):
                fetch_all(placement.model.checkpoint)
        self.card = card_of(placement.model, placement.model_config.max_context)
        self.model = placement.model.id
        self.name = self.name or self.model
        return placement

    async def survey(self, *, may_download: bool = False) -> Survey:
        """Find the faults that can be found with nothing loaded, and so with nothing evicted."""
        placement = await asyncio.to_thread(self.open, may_download=may_download)
        await placement.read_tokenizer()
        (engine, _), model = placement.local_stages(self.options)[0], placement.model
        config = self.options.device_config.configure(engine, placement.model_config)
        costs = await estimate(engine, config)
        pools, keeps_context = model.pooler is not None, self.options.max_context is not None
        need = need_of(costs, model.n_layers, placement.model_config, pools=pools, keeps_context=keeps_context)
        return Survey(placement, need, usable_memory(costs, config))

    def current_card(self) -> Card | None:
        """A loaded model's context is what its memory holds."""
        if (loaded := loaded_model(self.llm)) is None:
            return self.card
        self.card = self.card or card_of(loaded.model)
        return replace(self.card, context_length=loaded.context_length)

    def known_card(self) -> Card:
        if (card := self.current_card()) is None:
            raise ModelError(self.fault) if self.fault else UnavailableError(self.llm.waiting_for)
        return card

    async def tokenizer(self) -> Tokenizer | None:
        """Return it without loading the model, unless only a loaded engine has it."""
        if (loaded := loaded_model(self.llm)) is not None:
            return loaded.tokenizer
        return await (await asyncio.to_thread(self.open)).read_tokenizer()

    def note_fault(self, error: Exception, *, is_fatal: bool = False) -> None:
        """Whoever a fatal one is raised to reports it."""
        is_explained = isinstance(error, InfercoreError | OSError)
        self.fault = str(error) if is_explained else describe(error)
        if not is_fatal:
            logger.error("%s cannot be loaded. %s", self.name, self.fault, exc_info=not is_explained)

    def status(self) -> dict[str, Any]:
        card = self.current_card()
        return {
            "name": self.name,
            "task": card and card.task,
            "context_length": card and card.context_length,
            "state": self.state,
            "error": self.fault,
            "memory_bytes": self.memory,
            "active_requests": self.leases,
            "requests": self.requests,
            "loads": self.loads,
            "expires_in": None if self.expires is None else max(self.expires - time.time(), 0),
        }
