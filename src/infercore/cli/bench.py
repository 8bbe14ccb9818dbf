"""`infercore bench`."""

from typing import Annotated, Any

from infercore.cli.options import integers, machine_settings, model_settings, option, with_options
from infercore.cli.terminal import printable


@with_options(model_settings, machine_settings)
def bench(
    settings: dict[str, Any],
    concurrency: Annotated[str, option("concurrency", "How many sequences at once, for each row.", "N,N")] = "1,8",
    prompt_tokens: Annotated[int, option("prompt-tokens", "The length of each prompt.", "N")] = 128,
    new_tokens: Annotated[int, option("new-tokens", "The length of each answer.", "N")] = 128,
    runs: Annotated[int, option("runs", "How many runs to take the median of.", "N")] = 3,
    random_weights: Annotated[bool, option("random-weights", "Need only the model's config.json.")] = False,
    as_json: Annotated[bool, option("json", "Print JSON instead of a table.")] = False,
) -> None:
    """Measure speed and memory, beside this machine's limit."""
    from infercore.bench.workload import Workload, measure
    from infercore.cli.interrupts import run_async

    concurrencies = tuple(integers("concurrency", concurrency))
    workload = Workload(concurrencies=concurrencies, prompt_tokens=prompt_tokens, new_tokens=new_tokens, runs=runs)
    report = run_async(measure({**settings, "random_weights": random_weights, "speculate": False}, workload))
    print(report.to_json() if as_json else printable(report.to_table()))
