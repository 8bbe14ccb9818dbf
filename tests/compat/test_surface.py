"""What a release offered is still there, and the check notices when it is not."""

import subprocess
import sys
from itertools import count
from pathlib import Path
from typing import Annotated

import pytest
import typer
from pydantic import BaseModel, create_model
from typer.testing import CliRunner

from tests.compat.exports import describe_packages
from tests.compat.surface import breaks, describe_command, describe_routes, loads

SOURCE = """
import abc

class Engine(abc.ABC):
    def __init__(self, model, *, threads=1):
        self.model = model

    async def load(self, shard): ...

def serve(port=80): ...
"""
LAZY = """
from importlib import import_module

__all__ = ["Engine", "serve"]

def __getattr__(name):
    return getattr(import_module(f"{__name__}.MODULE"), name)
"""
_numbers = count()


@pytest.fixture(scope="module")
def today():
    """From a process of its own, in which no test has imported or patched anything."""
    command = [sys.executable, "-m", "tests.compat.surface"]
    return loads(subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True))


@pytest.mark.slow
def test_the_released_surface_holds(release, today):
    found = breaks(loads((release / "surface.txt").read_text("utf-8")), today)
    assert not found, "\n".join(found)


@pytest.fixture
def package(tmp_path, monkeypatch):
    def described(source, module="first"):
        (folder := tmp_path / (name := f"sample{next(_numbers)}")).mkdir()
        (folder / "__init__.py").write_text(LAZY.replace("MODULE", module))
        (folder / f"{module}.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)
        return {key.removeprefix(f"{name}."): value for key, value in describe_packages([name]).items()}

    return described


@pytest.mark.parametrize(
    ("old", "new", "found"),
    [
        ("def serve", "def listen", "serve: it is gone"),
        ("self.model", "self._model", "Engine.model: it is gone"),
        (", *, threads=1", "", "Engine.__init__: parameter was removed: threads"),
        ("port=80", "port=81", "serve: parameter default was changed: port"),
        ("self, shard", "self, shard, rank", "Engine.load: parameter was added as required: rank"),
        ("async def", "def", "Engine.load: it was async def(self, shard), and is def(self, shard)"),
        ("    async", "    @abc.abstractmethod\n    async", "Engine.load(abstract): it is now required"),
    ],
)
def test_a_change_to_an_export_is_a_break(package, old, new, found):
    assert breaks(package(SOURCE), package(SOURCE.replace(old, new))) == [found]


def test_a_move_an_alias_and_a_new_option_are_no_breaks(package):
    changed = SOURCE.replace("class Engine", "class Stage").replace("port=80", "port=80, host=None") + "Engine = Stage"
    assert breaks(package(SOURCE), package(changed, module="second")) == []


def test_a_lost_command_flag_or_variable_is_a_break():
    def described(*commands):
        app = typer.Typer(add_completion=False, rich_markup_mode=None)
        app.callback()(lambda: None)
        for name, command in commands:
            app.command(name)(command)
        return describe_command([], lambda *words: CliRunner().invoke(app, [*words, "--help"]).output)

    def old(raw: bool = False, seed: Annotated[int, typer.Option(envvar="SEED")] = 0): ...

    def new(model: str, seed: int = 0, top_k: int = 0): ...

    assert breaks(described(("run", old), ("token", lambda: None)), described(("run", new))) == [
        "command.run.--no-raw: it is gone",
        "command.run.--raw: it is gone",
        "command.run.--seed: it is no longer SEED",
        "command.run.<1>: it is now required",
        "command.token.--help: it is gone",
        "command.token: it is gone",
    ]


def test_a_lost_route_or_field_is_a_break():
    def described(paths, request: type[BaseModel], reply: type[BaseModel]):
        def content(model):
            return {"content": {"application/json": {"schema": model.model_json_schema()}}}

        operation = {"post": {"requestBody": content(request), "responses": {"200": content(reply)}}}
        return describe_routes({"paths": dict.fromkeys(paths, operation)})

    old = create_model("Request", stop=(str | list[str], ""), seed=(int, 0)), create_model("Reply", id=str, text=str)
    new = create_model("Request", stop=(str, ""), user=str, n=(int, 1)), create_model("Reply", id=(str, ""), cost=int)
    assert "POST /b: it is gone" in breaks(described(["/a", "/b"], *old), described(["/a"], *old))
    assert breaks(described(["/a"], *old), described(["/a"], *new)) == [
        "POST /a reply 200.id: it is no longer always",
        "POST /a reply 200.text: it is gone",
        "POST /a request.seed: it is gone",
        "POST /a request.stop: it is no longer array",
        "POST /a request.stop[]: it is gone",
        "POST /a request.user: it is now required",
    ]
