"""Chooses the device, the precision and the path."""

import logging
from dataclasses import replace
from importlib import import_module

import torch

from infercore import ConfigError, EngineConfig, EngineError
from infercore.models import MlpSpec
from infercore_torch import devices
from infercore_torch.engine import TorchEngine
from infercore_torch.kernels import Kernels
from infercore_torch.paged.engine import PagedEngine
from infercore_torch.paged.graphs import Recorder
from infercore_torch.plain.engine import PlainEngine
from infercore_torch.precision import Precision, choose_precision, has_bags

logger = logging.getLogger("infercore.torch")


def create_engine(config: EngineConfig) -> TorchEngine:
    device = devices.resolve(config.device)
    precision = precision_of(config, device)
    path, graphs = _option(config, "kernels", "triton", "experimental", "torch"), _option(config, "graphs", "on", "off")
    kernels = None
    if config.checkpoint and config.checkpoint.spec.pools:
        # The paged path is built around sampling. Options for it are no error, since other models may need them.
        return _plain_engine(config, device, replace(precision, bits=None) if device.type == "cuda" else precision)
    if path in ("triton", "experimental") or (path is None and device.type == "cuda"):
        try:
            kernels = _triton_kernels(device, precision, is_experimental=path == "experimental")
        except EngineError as error:
            if path is not None or precision.bits is not None:
                raise
            logger.warning("%s The slower plain path runs instead.", error)
    can_record = kernels is not None and device.type == "cuda"
    if graphs == "on" and not can_record:
        raise ConfigError("graphs=on needs a CUDA device and the Triton kernels.")
    if path != "experimental" and config.checkpoint and "experts" in config.checkpoint.spec.features:
        if graphs == "on":
            raise ConfigError("An MoE has CUDA graphs only with kernels=experimental. Leave out graphs=on.")
        can_record = False
    if config.group is not None and graphs != "on":  # NCCL inside a graph has never been run
        can_record = False
    if kernels is not None:
        from infercore_torch.proven.engine import ProvenEngine

        engine = PagedEngine if path == "experimental" else ProvenEngine
        return engine(config, device, precision, kernels, Recorder if can_record and graphs != "off" else None)
    if precision.bits is not None and device.type == "cuda":
        raise ConfigError(f"On CUDA, int{precision.bits} needs the Triton kernels. Leave out kernels=torch.")
    return _plain_engine(config, device, precision)


def _plain_engine(config: EngineConfig, device: torch.device, precision: Precision) -> PlainEngine:
    if device.type == "cpu" and precision.bits is not None and has_bags():
        precision = replace(precision, in_bags=precision.dtype == torch.float32)
        if precision.dtype == torch.float16 or (precision.dtype, precision.bits) == (torch.float32, 4):
            logger.warning("On this CPU, %s is several times slower than with bfloat16.", precision.name)
    return PlainEngine(config, device, precision)


def precision_of(config: EngineConfig, device: torch.device) -> Precision:
    stored = config.checkpoint.dtype if config.checkpoint else "float32"
    # Where a norm follows each block, as in Gemma 3, nothing in training keeps the block's own result small.
    exceeds_float16 = config.checkpoint is not None and "post_norms" in config.checkpoint.spec.features
    # A quantised file is not quantised again by default. Each engine then keeps what it can of it packed.
    is_kept = (config.checkpoint and config.checkpoint.block_formats) or config.is_encoder  # int8 moves its vectors
    quantize = config.quantize or ("none" if is_kept else None)
    return choose_precision(device, config.dtype, quantize, stored, exceeds_float16=exceeds_float16)


def _option(config: EngineConfig, name: str, *choices: str) -> str | None:
    if (value := config.options.get(name)) not in (None, *choices):
        raise ConfigError(f"The engine option {name} must be {' or '.join(choices)}, not {value!r}.")
    return value


def _triton_kernels(device: torch.device, precision: Precision, *, is_experimental: bool) -> Kernels:
    """Return the kernels, once one of them has run. Triton may be missing, or lack the C compiler that it needs."""
    problem = f"The Triton kernels cannot run on {device}"
    try:
        from infercore_torch.kernels.fused import Fused
        from infercore_torch.kernels.tuning import Chip
        from infercore_torch.proven.kernels import ProvenKernels

        if import_module("triton").knobs.runtime.interpret:
            if precision.dtype == torch.bfloat16:
                raise EngineError(f"{problem}: Triton's interpreter has no bfloat16. Pass another --dtype.")
        elif device.type != "cuda":
            raise EngineError(f"{problem}, unless TRITON_INTERPRET=1 is set.")
        elif (capability := torch.cuda.get_device_capability(device)) < (8, 0):
            raise EngineError(f"{problem}: they need compute capability 8.0, not {capability[0]}.{capability[1]}.")
        fused = (Fused if is_experimental else ProvenKernels)(Chip.of(device, is_experimental=is_experimental))
        with torch.cuda.device(device.index if device.type == "cuda" else -1):
            fused.activate(torch.zeros(1, 16, device=device), MlpSpec(size=16, activation="relu", gated=False))
    except EngineError:
        raise
    except Exception as error:
        raise EngineError(f"{problem}: {type(error).__name__}: {str(error).strip().rstrip('.')}.") from error
    return fused
