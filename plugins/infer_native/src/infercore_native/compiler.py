"""Compiles the kernels. The wheel's build hook runs this file alone, so it imports only the standard library."""

import hashlib
import os
import platform
import shlex
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

OLDEST_MACOS = "11.0"
BLOCK_FORMATS = ("Q4_0", "Q5_0", "Q8_0", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS", "MXFP4", "Q4_1")

_SOURCES = Path(__file__).with_name("c")
# Left to itself, the compiler would fuse a product with a sum in one copy of a loop and not in another.
_FLAGS = ("-O3", "-std=gnu11", "-ffp-contract=off", "-fno-math-errno", "-fPIC", "-fvisibility=hidden", "-pthread")
_AVX2 = "-mavx2 -mfma -mf16c -mtune=haswell"
_AVX512 = f"{_AVX2} -mavx512f -mavx512dq -mavx512bw -mavx512vl"
_ARM = "-fno-schedule-insns -march="  # GCC would move loads early until it ran out of registers


class CompilerError(Exception):
    """It says what to do."""


@dataclass(frozen=True)
class InstructionSet:
    """`name` is that of its file in c/vectors. `draft_cost` is the share of a step that one more position adds."""

    name: str
    label: str
    machine: str
    flags: str
    draft_cost: float


INSTRUCTION_SETS = (  # each machine's best first
    InstructionSet("avx512-vnni", "AVX-512 VNNI", "x86_64", f"{_AVX512} -mavx512vnni", 0.06),
    InstructionSet("avx-vnni", "AVX-VNNI", "x86_64", f"{_AVX2} -mavxvnni", 0.1),
    InstructionSet("avx512", "AVX-512", "x86_64", _AVX512, 0.15),
    InstructionSet("avx2", "AVX2", "x86_64", _AVX2, 0.15),
    InstructionSet("i8mm", "NEON and i8mm", "aarch64", f"{_ARM}armv8.2-a+dotprod+i8mm", 0.15),
    InstructionSet("dotprod", "NEON and dot products", "aarch64", f"{_ARM}armv8.2-a+dotprod", 0.15),
    InstructionSet("neon", "NEON", "aarch64", f"{_ARM}armv8-a", 0.3),
)


@dataclass(frozen=True)
class Library:
    """The kernels of one instruction set, or of one of its block formats. With neither, the check of the CPU."""

    instructions: InstructionSet | None = None
    block_format: str | None = None

    @property
    def name(self) -> str:
        return f"{self.instructions.name}.{self.block_format or 'main'}" if self.instructions else "features"

    @property
    def sources(self) -> list[Path]:
        folder = "blocks" if self.block_format else "" if self.instructions else "cpu"
        return sorted((_SOURCES / folder).glob("*.c"))

    @property
    def flags(self) -> list[str]:
        if self.instructions is None:
            return []
        vectors = f'-DINSTRUCTIONS="vectors/{self.instructions.name.replace("-", "_")}.h"'
        return [*self.instructions.flags.split(), vectors, *[f"-DFORMAT={self.block_format}"] * bool(self.block_format)]


def libraries_of(sets: Sequence[InstructionSet]) -> list[Library]:
    return [Library(), *(Library(each, name) for name in (None, *BLOCK_FORMATS) for each in sets)]


@dataclass(frozen=True)
class Compiler:
    """gcc or clang. Its methods raise a CompilerError if it is missing or fails."""

    command: tuple[str, ...]

    @classmethod
    def of_environment(cls) -> "Compiler":
        target = ("-arch", platform.machine(), f"-mmacosx-version-min={OLDEST_MACOS}") * (sys.platform == "darwin")
        return cls((*shlex.split(os.environ.get("CC") or "cc"), *target, *_FLAGS))

    @cached_property
    def machine(self) -> str:
        """The one that it compiles for, which need not be this one."""
        for each in INSTRUCTION_SETS if sys.platform != "win32" else ():
            if f"#define __{each.machine}__ " in self._macros:
                return each.machine
        raise CompilerError("Its kernels are for x86-64 and 64-bit Arm, on Linux or macOS.")

    @cached_property
    def key(self) -> str:
        """It changes with the sources and the compiler."""
        sources = (path.read_text("utf-8") for path in sorted(_SOURCES.rglob("*.[ch]")))
        parts = [self.machine, *self.command, repr(INSTRUCTION_SETS), *sorted(self._macros.splitlines()), *sources]
        return hashlib.sha256("\n".join(parts).encode()).hexdigest()[:16]

    def knows(self, instructions: InstructionSet) -> bool:
        """An older compiler lacks the newest sets."""
        if instructions.machine != self.machine:
            return False
        try:
            self._run(*instructions.flags.split(), "-E", "-x", "c", os.devnull)
        except CompilerError:
            return False
        return True

    def libraries(self) -> list[Library]:
        """Return all that it can build."""
        if not (sets := [each for each in INSTRUCTION_SETS if self.knows(each)]):
            raise CompilerError(f"{self.command[0]} has none of the instruction sets. Set CC to a newer compiler.")
        return libraries_of(sets)

    def build(self, library: Library) -> bytes:
        with TemporaryDirectory() as scratch, ThreadPoolExecutor() as pool:
            objects = {str(source): f"{scratch}/{source.stem}.o" for source in library.sources}
            list(pool.map(lambda source: self._run(*library.flags, "-c", source, "-o", objects[source]), objects))
            self._run("-shared", *objects.values(), "-lm", "-o", linked := f"{scratch}/{library.name}.so")
            return Path(linked).read_bytes()

    @cached_property
    def _macros(self) -> str:
        return self._run("-dM", "-E", "-x", "c", "-include", "pthread.h", os.devnull)

    def _run(self, *arguments: str) -> str:
        program, command = self.command[0], (*self.command, *arguments)
        try:
            return subprocess.run(command, capture_output=True, text=True, errors="replace", check=True).stdout
        except OSError:
            raise CompilerError(f"There is no C compiler {program!r}. Install gcc or clang, or set CC.") from None
        except subprocess.CalledProcessError as error:
            said = next((line for line in error.stderr.splitlines() if "error" in line), error.stderr[:200])
            raise CompilerError(
                f"{program} cannot compile the kernels ({said}). Set CC, or choose another --engine."
            ) from None
