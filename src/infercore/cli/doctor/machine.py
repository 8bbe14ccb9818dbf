"""Checks this machine: its memory, its engines and devices, and its caches."""

import os
import platform
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryFile

from huggingface_hub.constants import HF_HUB_CACHE

import infercore
from infercore.cli.doctor.findings import Finding
from infercore.cli.doctor.stored import check_stored
from infercore.contract import EngineError
from infercore.engine import machine
from infercore.engine.sizes import format_size
from infercore.plugins.choice import EngineRequirements, best_engine
from infercore.plugins.registry import Registry, install_hint, usable_devices

_ENOUGH_BYTES = 2**30  # for the default model, in memory and in each cache


def check_machine(*, has_nodes: bool) -> Iterator[Finding]:
    system = f"Python {platform.python_version()}, {platform.system()} on {platform.machine()}"
    yield Finding("ok", "infercore", f"{infercore.__version__}, with {system}")
    text = f"{machine.default_threads()} threads, and {format_size(free := machine.free_memory())} of free memory"
    if free < _ENOUGH_BYTES:
        yield Finding("warning", "machine", text, "Close other programs, or choose --quantize int4 or a small model.")
    else:
        yield Finding("ok", "machine", text)
    yield from _engines(Registry.installed(), has_nodes)
    yield _cache("converted weights", machine.cache_dir(), "INFERCORE_CACHE_DIR")
    yield from check_stored(machine.cache_dir().absolute())
    yield _cache("downloads", Path(HF_HUB_CACHE), "HF_HOME")


def _engines(registry: Registry, has_nodes: bool) -> Iterator[Finding]:
    devices: set[str] = set()
    for name, engine in registry.engines.items():
        try:
            devices.update(own := usable_devices(engine))
            yield Finding("ok", f"engine {name}", f"devices: {', '.join(own)}")
        except EngineError as error:
            yield Finding("warning", f"engine {name}", str(error))
    for name, reason in registry.failures.items():
        yield Finding("problem", f"plugin {name}", f"It failed to load: {reason}", "Install it again, or uninstall it.")
    for name, launcher in registry.launchers.items():
        yield Finding("ok", f"launcher {name}", launcher.summary or "installed")
    try:
        yield Finding("ok", "default engine", best_engine(registry, None, EngineRequirements()).name)
    except EngineError:
        text = "None can run a model here, so this machine can only be a head."
        yield Finding("warning" if has_nodes else "problem", "default engine", text, install_hint("onnx"))
    if shutil.which("nvidia-smi") and "cuda" not in devices:
        remedy = (
            f"{install_hint('torch')}, with a CUDA build of torch. Check 'nvidia-smi' and CUDA_VISIBLE_DEVICES too."
        )
        yield Finding("warning", "GPU", "NVIDIA's driver is installed, but no engine has a cuda device.", remedy)
    if (platform.system(), platform.machine()) == ("Darwin", "arm64") and "mlx" not in registry.engines:
        yield Finding("warning", "GPU", "This is Apple silicon, and the mlx engine is missing.", install_hint("mlx"))


def _cache(subject: str, folder: Path, variable: str) -> Finding:
    folder = folder.absolute()
    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))  # nothing is made by a check
    try:
        TemporaryFile(dir=nearest).close()
    except OSError as error:
        text = f"Nothing can be written in {folder}: {error.strerror}."
        return Finding("problem", subject, text, f"Set {variable} to a folder that you may write in.")
    size, free = 0, shutil.disk_usage(nearest).free
    for parent, _, names in os.walk(folder):
        with suppress(OSError):
            size += sum(os.lstat(os.path.join(parent, name)).st_size for name in names)
    text = f"{format_size(size)} in {folder}, with {format_size(free)} free"
    if free < _ENOUGH_BYTES:
        return Finding("warning", subject, text, f"Make room on that disk, or set {variable} to a folder on another.")
    return Finding("ok", subject, text)
