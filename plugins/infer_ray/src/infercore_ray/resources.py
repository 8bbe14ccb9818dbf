"""The launcher's options, checked."""

import math
from dataclasses import dataclass

from infercore import ConfigError
from infercore.plugins import Launch

OPTIONS = ("address", "cpus", "gpus", "resources", "placement", "wait")

_PLACEMENTS = ("spread", "pack", "strict_spread", "strict_pack")
_LARGEST = 10**6
_WAIT_S = 5


@dataclass(frozen=True, kw_only=True)
class Resources:
    """`bundle` is what each node reserves, by Ray's names. `wait` is the seconds that Ray has to find the room."""

    address: str
    bundle: dict[str, float]
    placement: str
    wait: float

    @classmethod
    def of(cls, launch: Launch) -> "Resources":
        options, settings = launch.options, launch.settings
        on_gpu = settings.get("device", "").startswith("cuda")
        bundle = {
            "CPU": _number("cpus", options.get("cpus", settings.get("threads", 1))),
            "GPU": _number("gpus", options.get("gpus", on_gpu)),
            "memory": settings.get("memory", 0),
        }
        for pair in filter(None, options.get("resources", "").split(",")):
            name, _, amount = pair.strip().rpartition(":")
            if not name or name in bundle:
                raise ConfigError(f"The launcher option resources is like fast_disk:1,big:0.5, not {pair!r}.")
            bundle[name] = _number("resources", amount)
        if not bundle["CPU"]:
            raise ConfigError("The launcher option cpus must be above 0.")
        # Stages on one machine's CPUs would share its memory's size and speed. Those on its GPUs share neither.
        if (placement := options.get("placement", "pack" if bundle["GPU"] else "spread")) not in _PLACEMENTS:
            raise ConfigError(f"The launcher option placement is one of {', '.join(_PLACEMENTS)}, not {placement!r}.")
        return cls(
            address=options.get("address", "auto"),
            bundle={name: amount for name, amount in bundle.items() if amount},
            placement=placement.upper(),
            wait=_number("wait", options.get("wait", _WAIT_S)),
        )


def _number(name: str, given: str | float) -> float:
    try:
        value = float(given)
    except ValueError:
        value = math.nan
    if not 0 <= value <= _LARGEST:
        raise ConfigError(f"The launcher option {name} takes numbers from 0 to {_LARGEST}, not {given!r}.")
    return value
