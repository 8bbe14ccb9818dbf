"""Engines with no scheduler in front of them."""

import os
from dataclasses import replace
from typing import Any

from infercore.contract import ConfigError, Costs, InferenceEngine, Shard
from infercore.llm.options import Options
from infercore.llm.placement import place
from infercore.plugins.survey import survey


class EngineFactory:
    """For a program that drives a stage itself. It takes the arguments of `LLM`, and checks them as that does.

    Attributes:
        spec: The engine that was chosen.
        config: What each engine is given. It asks for no snapshots.
        model: The checkpoint, or the description of a model that the engine has built in.
        whole: The shard that has every layer.
    """

    def __init__(self, model: str | os.PathLike[str] | None = None, **options: Any) -> None:
        checked = Options(**options)
        if checked.has_nodes or checked.split is not None or not isinstance(checked.engine, str | None):
            raise ConfigError("An EngineFactory makes engines of one kind, and takes no split and no nodes.")
        placement = place(None if model is None else os.fspath(model), checked)
        (self.spec,) = placement.engines
        self._model_config, self._device_config = placement.model_config, checked.device_config
        self.config = replace(checked.device_config.configure(self.spec, placement.model_config), snapshots=False)
        self.model = placement.model.description
        self.whole = Shard(self.config.model_id, 0, placement.model.n_layers - 1, placement.model.n_layers)

    def create(self) -> InferenceEngine:
        """Return a new engine. The caller loads it, and closes it."""
        return self.spec.create(self.config)

    async def estimate(self) -> Costs:
        """Return what a stage would take, with the memory and the speed that this machine has for it."""
        offer = await survey(self.spec, self._model_config, self._device_config)
        return replace(offer.costs, device_memory=offer.memory, bandwidth=offer.bandwidth)
