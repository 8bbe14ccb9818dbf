"""Says what a Ray cluster lacks. It does no I/O."""

from collections.abc import Mapping, Sequence

from infercore.plugins import Launch
from infercore_ray.resources import Resources


def explain(
    launch: Launch, resources: Resources, machines: Sequence[Mapping[str, float]], free: Mapping[str, float]
) -> str:
    """`machines` has the resources of each live Ray node, and `free` what is unreserved of them all."""
    count, lacks = launch.replicas * launch.nodes, []
    for name, each in resources.bundle.items():
        amounts = [machine.get(name, 0) for machine in machines]
        if count * each > (unreserved := free.get(name, 0)):
            has = f"{_amount(name, sum(amounts))}, with {_amount(name, unreserved)} free"
            lacks.append(f"They need {_amount(name, count * each)}, and it has {has}.")
        elif each > max(amounts):
            lacks.append(
                f"Each needs {_amount(name, each)}, and its largest machine has {_amount(name, max(amounts))}."
            )
    if not lacks:
        bundle = " and ".join(_amount(*pair) for pair in resources.bundle.items())
        placement = resources.placement.lower()
        lacks.append(f"Each needs {bundle}, and its {len(machines)} machines cannot place them by {placement}.")
    advice = "Add machines or ask for less. If it scales by itself, raise --launcher-option wait=SECONDS."
    return " ".join([f"The Ray cluster has no room for {count} node{'s' * (count > 1)}.", *lacks, advice])


def _amount(name: str, amount: float) -> str:
    return f"{amount / 2**30:.1f} GiB of memory" if name == "memory" else f"{amount:g} {name}"
