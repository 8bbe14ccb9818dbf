"""`infercore plan`."""

from typing import Any

from infercore.cli.options import cluster_settings, machine_settings, model_settings, with_options
from infercore.cli.terminal import printable


@with_options(model_settings, machine_settings, cluster_settings)
def plan(settings: dict[str, Any]) -> None:
    """Show how 'serve' would split the model, with its memory and speed, and load nothing."""
    from infercore.cli.interrupts import run_async
    from infercore.llm.cluster import describe_plan
    from infercore.llm.options import Options
    from infercore.llm.placement import place

    model = settings.pop("model", None)
    options = Options(**settings)
    print(printable(run_async(describe_plan(place(model, options, dry_run=True), options))))
