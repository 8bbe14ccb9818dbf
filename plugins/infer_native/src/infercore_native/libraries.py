"""Chooses an instruction set, and loads its kernels: the wheel's own, or else ones that are compiled here, once."""

import ctypes
import logging
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path

from infercore import ConfigError, EngineError
from infercore.engine import Store
from infercore_native.compiler import INSTRUCTION_SETS, Compiler, CompilerError, InstructionSet, Library
from infercore_native.structures import declare

logger = logging.getLogger("infercore.native")

_BUILT = Path(__file__).with_name("lib")
_compiler = cache(Compiler.of_environment)


def choose_instructions(name: str, folder: Path) -> InstructionSet:
    """Return that set, or the `best`. Raise an error that says why, unless its kernels can run here."""
    names = ["best", *(each.name for each in INSTRUCTION_SETS)]
    if name not in names:
        raise ConfigError(f"The engine option instructions is one of {', '.join(names)}, not {name!r}.")
    for each in usable_instructions(folder):
        if name in ("best", each.name):
            return each
    if usable := [each.name for each in usable_instructions(folder)]:
        raise ConfigError(f"This CPU or this build lacks the instructions {name}. Choose from: {', '.join(usable)}.")
    raise EngineError("This CPU lacks AVX2, FMA or F16C.")


def usable_instructions(folder: Path) -> Iterator[InstructionSet]:
    """Return those that this CPU has, and that the wheel or the compiler has too, the best first."""
    can_run = _load(folder, Library()).can_run
    return (each for each in INSTRUCTION_SETS if can_run(each.name.encode()) and _is_at_hand(each))


def load_kernels(instructions: InstructionSet, folder: Path) -> ctypes.CDLL:
    return declare(_load(folder, Library(instructions)))


def load_block_kernels(instructions: InstructionSet, folder: Path, formats: Collection[str]) -> dict[str, ctypes.CDLL]:
    """Return a library for each of these block formats. Compiling them all would hold up a model that has none."""
    with ThreadPoolExecutor() as pool:
        libraries = pool.map(partial(_load, folder), [Library(instructions, name) for name in formats])
        return dict(zip(formats, libraries, strict=True))


def _built(library: Library) -> Path:
    return _BUILT / f"{library.name}.so"


@cache
def _is_at_hand(instructions: InstructionSet) -> bool:
    return _built(Library(instructions)).exists() if _BUILT.exists() else _compiler().knows(instructions)


def _load(folder: Path, library: Library) -> ctypes.CDLL:
    if _BUILT.exists():
        path, advice = _built(library), "Install infercore-native again."
    else:
        try:
            stem = f"{library.name}-{_compiler().key}"
            path = Store(folder / "kernels").ensure_made(stem, ".so", partial(_build, library))
        except CompilerError as error:
            raise EngineError(str(error)) from None
        advice = "Set INFERCORE_CACHE_DIR to a folder that may hold programs."
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise EngineError(f"Cannot load the kernels: {error}. {advice}") from None


@cache
def _build(library: Library) -> bytes:
    if library.instructions:
        logger.info("Compiling the %s kernels for this CPU, once.", library.block_format or "main")
    return _compiler().build(library)
