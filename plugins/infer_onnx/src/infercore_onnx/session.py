"""Opens a graph in ONNX Runtime."""

from contextlib import nullcontext
from pathlib import Path

import onnxruntime

from infercore import ConfigError, EngineError
from infercore_onnx.huge_pages import huge_pages

_SUFFIX = "ExecutionProvider"
_CPU = "CPUExecutionProvider"
_REMOTE = "AzureExecutionProvider"  # part of every build, and calls a web service: it is no device
WINDOW_EXCESS = int(tuple(map(int, onnxruntime.__version__.split(".")[:2])) < (1, 24))
"""Before 1.24, the newest that Python 3.10 has, a sliding window did not count the position itself."""

_FATAL_ONLY = 4  # errors reach us as exceptions, and need not be printed as well


def providers() -> dict[str, str]:
    """The installed execution providers, by their `--device` names."""
    names = onnxruntime.get_available_providers()
    return {name.removesuffix(_SUFFIX).lower(): name for name in names if name != _REMOTE}


def open_session(
    graph: Path, device: str, threads: int, *, shares_cores: bool, is_fused: bool = True, is_brief: bool = False
) -> onnxruntime.InferenceSession:
    """`device` is a name from `providers`, perhaps with an index, as in `cuda:1`. A brief one gets no huge pages."""
    name, _, index = device.partition(":")
    provider = providers().get(name)
    if provider is None or (index and (provider == _CPU or not index.isdecimal())):
        raise ConfigError(f"The onnx engine has no device {device!r} here. It has: {', '.join(providers())}.")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = _FATAL_ONLY
    if is_fused:  # then the optimiser would only slow the start
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    if shares_cores:
        options.add_session_config_entry("session.force_spinning_stop", "1")
    chosen = [(provider, {"device_id": index} if index else {})]
    if provider != _CPU:
        chosen.append((_CPU, {}))  # for the operators that the device lacks
    with nullcontext() if is_brief else huge_pages():
        session = onnxruntime.InferenceSession(str(graph), options, providers=chosen, enable_fallback=False)
    if provider not in session.get_providers():  # ONNX Runtime would carry on without it
        raise EngineError(f"ONNX Runtime could not start {provider}. Check its driver and libraries.")
    return session
