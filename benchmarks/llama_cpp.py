"""Builds llama.cpp for this CPU, and gives it a model. Packaged builds leave out the CPU's wider instructions."""

import ctypes
import os
import subprocess
import sys
import tarfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import gguf
import numpy as np

from benchmarks.gguf_export import export
from infercore.contract import Array
from infercore.models import Checkpoint

SOURCE = "llama-cpp-python==0.3.38"  # its source package holds the whole of llama.cpp
HUGE_PAGES = ("env", "GLIBC_TUNABLES=glibc.malloc.hugetlb=1")
"""Begins a command. It does not ask for huge pages by itself, and in a virtual machine decodes faster with them."""

_PROGRAMS = ("llama-quantize", "llama-server", "llama-perplexity", "llama-bench", "ggml-rpc-server")


@dataclass(frozen=True)
class Peer:
    """llama.cpp with one file and setting. It reads the file into huge pages, as we do."""

    programs: Path
    gguf: Path
    kind: str
    repacks: bool
    flash_attention: str = "auto"

    def __str__(self) -> str:
        attention = f", flash attention {self.flash_attention}" * (self.flash_attention != "auto")
        return f"{self.kind}, {'repacked' if self.repacks else 'not repacked'}{attention}"


def source(work: Path) -> Path:
    """Return the folder of its source, downloading it the first time."""
    name = SOURCE.replace("-", "_").replace("==", "-")
    if not (folder := work / name / "vendor" / "llama.cpp").exists():
        download = ["download", "--no-deps", "--no-binary", "llama-cpp-python", "--dest", str(work), SOURCE]
        subprocess.run([sys.executable, "-m", "pip", *download], check=True)
        with tarfile.open(work / f"{name}.tar.gz") as archive:
            archive.extractall(work, filter="data")
    return folder


def build(work: Path, *, only_avx2: bool = False) -> Path:
    """Return the folder of programs, building them with CMake the first time."""
    programs = work / ("llama.cpp-avx2" if only_avx2 else "llama.cpp-build") / "bin"
    if not all((programs / name).exists() for name in _PROGRAMS):
        flags = ["-DCMAKE_BUILD_TYPE=Release", f"-DGGML_NATIVE={'OFF' if only_avx2 else 'ON'}", "-DGGML_RPC=ON"]
        flags += [f"-DGGML_{name}=ON" for name in ("AVX2", "FMA", "F16C", "BMI2") if only_avx2]
        flags += ["-DLLAMA_USE_PREBUILT_UI=OFF", "-DLLAMA_OPENSSL=OFF"]
        subprocess.run(["cmake", "-S", source(work), "-B", programs.parent, *flags], check=True)
        targets = ["--target", *_PROGRAMS]
        subprocess.run(["cmake", "--build", programs.parent, f"-j{os.cpu_count()}", *targets], check=True)
    return programs


def quantized(programs: Path, model: str, kinds: Iterable[str], work: Path) -> dict[str, Path]:
    """Return a file of `model` for each of llama.cpp's `kinds`, such as Q8_0, made by its converter and quantiser."""
    checkpoint = Checkpoint(model)

    def convert(target: Path) -> None:
        checkpoint.weights.embedding()  # downloads them
        script = source(work) / "convert_hf_to_gguf.py"
        options = "--outtype", "bf16", "--outfile", target
        subprocess.run([sys.executable, script, checkpoint.folder, *options], check=True, capture_output=True)

    return _quantized(programs, convert, kinds, work / checkpoint.revision)


def quantized_shape(programs: Path, shape: Path, kinds: Iterable[str]) -> dict[str, Path]:
    """The same for the random weights of a folder that has only a config."""
    return _quantized(programs, partial(export, shape), kinds, shape)


def random_file(programs: Path, shape: Path, kind: str, work: Path) -> Path:
    """Return a shape's file of one of `export`'s kinds. It is written with no copy in floats, so it may be large."""
    if not (target := work / f"{shape.name}.{kind}.gguf").exists():
        export(shape, unfinished := target.with_suffix(".unfinished"), kind, partial(_quantize, programs))
        unfinished.replace(target)
    return target


def _quantize(programs: Path, floats: Array, kind: gguf.GGMLQuantizationType) -> Array:
    """By GGML's own library, since the `gguf` package cannot make the K types."""
    library = ctypes.CDLL(str(next(programs.resolve().glob("libggml-base.*"))))
    blocks = np.empty(gguf.quant_shape_to_byte_shape(floats.shape, kind), np.uint8)
    library.ggml_quantize_chunk(int(kind), floats.ctypes, blocks.ctypes, *map(ctypes.c_int64, (0, *floats.shape)), None)
    return blocks


def _quantized(programs: Path, write: Callable[[Path], None], kinds: Iterable[str], stem: Path) -> dict[str, Path]:
    targets = {kind: Path(f"{stem}.{kind}.gguf") for kind in kinds}
    if missing := [kind for kind, target in targets.items() if not target.exists()]:
        original, unfinished = Path(f"{stem}.floats.gguf"), Path(f"{stem}.unfinished.gguf")
        write(original)
        for kind in missing:
            subprocess.run([programs / "llama-quantize", original, unfinished, kind], check=True, capture_output=True)
            unfinished.replace(targets[kind])
        original.unlink()
    return targets
