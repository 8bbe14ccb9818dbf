"""The entry point."""

import gc
import logging
import sys
from collections.abc import Callable
from typing import Annotated

import typer

import infercore
from infercore.cli import logs
from infercore.cli.bench import bench
from infercore.cli.doctor.command import doctor
from infercore.cli.engines import engines
from infercore.cli.models import list_models, pull, rm
from infercore.cli.node import node
from infercore.cli.options import drop_service_variables
from infercore.cli.plan import plan
from infercore.cli.run import run
from infercore.cli.serve import serve
from infercore.cli.status import status
from infercore.cli.terminal import printable
from infercore.cli.token import token

# A start makes very many objects that stay, and a step of 256 rows makes thousands that die with it. At Python's
# default of 700, the collector would trace them all.
_OBJECTS_BETWEEN_COLLECTIONS = 20_000

# Without rich's formatting, which alone would take most of the time that --help is allowed.
app = typer.Typer(add_completion=True, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
_BUILT_IN: dict[str, Callable[..., None]] = {
    "run": run,
    "serve": serve,
    "pull": pull,
    "list": list_models,
    "rm": rm,
    "node": node,
    "token": token,
    "plan": plan,
    "status": status,
    "doctor": doctor,
    "engines": engines,
    "bench": bench,
}
for name, command in _BUILT_IN.items():
    app.command(name)(command)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"infercore {infercore.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    """Run an open language model on whatever hardware you have. Plugins add commands, which 'engines' lists."""


def _run_plugin_command(name: str = "-", *arguments: str) -> bool:
    """Plugins are loaded only for a name that is not built in, which keeps --help quick."""
    if name.startswith("-") or name in _BUILT_IN:
        return False
    from infercore.models.downloads import adopt_variables
    from infercore.plugins.registry import EXTRAS, Registry

    registry = Registry.installed()
    if name in registry.commands:
        adopt_variables()  # the command may download by itself
        registry.commands[name].run(list(arguments))
    elif name in EXTRAS:
        registry.engine(name)  # if it is not installed, this says how to get it
    return name in registry.commands


def main() -> None:
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    logs.write_as(logs.Text())
    drop_service_variables()
    try:
        if not _run_plugin_command(*sys.argv[1:]):
            app(prog_name="infercore")
    except Exception as error:
        is_verbose = logging.getLogger("infercore").isEnabledFor(logging.DEBUG)
        if is_verbose or not isinstance(error, infercore.InfercoreError | OSError):
            raise
        if logs.is_json():
            logging.getLogger("infercore").error("%s", error)
            sys.exit(1)
        sys.exit(f"error: {printable(str(error))}")
