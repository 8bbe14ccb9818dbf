"""Compiles every instruction set's kernels into the wheel.

With no compiler that can, the wheel is plain Python, as an editable one is. Such an installation compiles what it needs
at first use, or leaves the work to another engine.
"""

import runpy
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

_LIBRARIES_AT_ONCE = 4  # and each compiles all its files at once


class Kernels(BuildHookInterface):  # type: ignore[type-arg]
    _scratch: TemporaryDirectory[str] | None = None

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":
            return
        own = SimpleNamespace(**runpy.run_path(f"{self.root}/src/infercore_native/compiler.py"))
        compiler = own.Compiler.of_environment()
        try:
            libraries = compiler.libraries()
            with ThreadPoolExecutor(_LIBRARIES_AT_ONCE) as pool:
                built = list(pool.map(compiler.build, libraries))
        except own.CompilerError as error:
            self.app.display_warning(f"This wheel has no compiled kernels. {error}")
            return
        self._scratch = TemporaryDirectory()
        for library, data in zip(libraries, built, strict=True):
            Path(self._scratch.name, f"{library.name}.so").write_bytes(data)
        build_data["force_include"][self._scratch.name] = "infercore_native/lib"
        build_data |= {"pure_python": False, "tag": f"py3-none-{_platform(compiler.machine, own.OLDEST_MACOS)}"}

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        if self._scratch:
            self._scratch.cleanup()


def _platform(machine: str, macos: str) -> str:
    """The kernels call nothing of Python's, so one wheel serves all its versions."""
    if sys.platform == "darwin":
        return f"macosx_{macos.replace('.', '_')}_{machine.replace('aarch64', 'arm64')}"
    return f"linux_{machine}"
