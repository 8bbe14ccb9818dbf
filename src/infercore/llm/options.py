"""The settings of one loaded model, and the checks that need no model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from infercore.contract import ConfigError
from infercore.plugins import EngineSpec, Registry

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


@dataclass(frozen=True, kw_only=True)
class Options:
    """The keyword arguments of `LLM` and `AsyncLLM`. None is a choice left to infercore.

    Attributes:
        engine: The engine's name, or one for each stage of `split`. By default the best that is usable here.
        dtype: The type to compute in. Given alone, it also means no quantisation.
        quantize: `none`, `int8` or `int4`.
        memory: The most for weights and cache together: bytes, or text such as `4GiB`.
        max_context: The most tokens in a prompt and its answer together.
        max_sequences: How many answers are generated at once.
        max_queue: How many more may wait.
        engine_options: Settings that the engine's plugin defines.
        split: How many layers each stage has. By default there is one stage.
        random_weights: Make up the weights, to time a model of which only `config.json` is at hand.
        registry: The plugins to use. By default those that are installed.
    """

    engine: str | Sequence[str] | None = None
    device: str | None = None
    dtype: str | None = None
    quantize: str | None = None
    threads: int | None = None
    memory: int | str | None = None
    max_context: int | None = None
    max_sequences: int = 32
    max_queue: int = 512
    engine_options: Mapping[str, str] = field(default_factory=dict)
    split: Sequence[int] | None = None
    random_weights: bool = False
    registry: Registry | None = None

    def __post_init__(self) -> None:
        for name, low, high in (
            ("threads", 1, 1024),
            ("max_context", 2, 2**31),
            ("max_sequences", 1, 4096),
            ("max_queue", 0, 2**31),
        ):
            value = getattr(self, name)
            is_optional = name in ("threads", "max_context")
            if not (value is None and is_optional) and (type(value) is not int or not low <= value <= high):
                raise ConfigError(f"{name} must be an integer from {low} to {high}, not {value!r}.")
        if not isinstance(self.device, str | None):
            raise ConfigError(f"device must be a name such as 'cpu', not {self.device!r}.")
        if not isinstance(self.memory, str | None) and (type(self.memory) is not int or self.memory < 0):
            raise ConfigError(f"memory must be a number of bytes or text such as '4GiB', not {self.memory!r}.")
        if not isinstance(self.random_weights, bool):
            raise ConfigError(f"random_weights must be True or False, not {self.random_weights!r}.")
        split = () if self.split is None else self.split
        if not isinstance(split, Sequence) or any(type(count) is not int or count < 0 for count in split):
            raise ConfigError(f"split must be a list of layer counts, not {self.split!r}.")

    def check_against(self, engines: Sequence[EngineSpec]) -> None:
        """Refuse a setting that an engine would ignore."""
        for engine in engines:
            for name, allowed in (("dtype", engine.dtypes), ("quantize", engine.quantizations)):
                if (value := getattr(self, name)) not in (None, *allowed):
                    raise ConfigError(
                        f"The {engine.name} engine has no {name} {value!r}. It has: {', '.join(allowed)}."
                    )
        known = sorted({option for engine in engines for option in engine.options})
        if unknown := [option for option in self.engine_options if option not in known]:
            raise ConfigError(
                f"There is no engine option {unknown[0]!r}. This engine has: {', '.join(known) or 'none'}."
            )
