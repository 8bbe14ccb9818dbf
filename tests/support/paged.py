"""The torch engine's CUDA path where there may be no GPU: the reference kernels, and a stand-in for CUDA graphs."""

from dataclasses import replace

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _get_current_dispatch_mode
from torch.utils._pytree import tree_leaves

import infercore_torch
from infercore_torch.factory import create_engine, precision_of
from infercore_torch.kernels import reference
from infercore_torch.paged.engine import PagedEngine
from tests.support.engines import registry_of

# What a capture forbids: reading a value on the host, and bringing one from there.
FORBIDDEN = ("_local_scalar_dense", "nonzero", "lift_fresh", "equal")


class Tape(TorchDispatchMode):
    """Like a CUDA graph, it repeats operations on the same memory, and runs none of the Python that queued them."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        assert function.overloadpacket.__name__ not in FORBIDDEN
        result = function(*args, **kwargs or {})
        self.calls.append((function, args, kwargs or {}, result))
        return result

    def replay(self):
        for function, args, kwargs, result in self.calls:
            for old, new in zip(tree_leaves(result), tree_leaves(function(*args, **kwargs)), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


class TapedKernels:
    """The reference kernels. Those that read their input on the host are one operation each, as a real kernel is."""

    def __getattr__(self, name):
        kernel = getattr(reference, name)

        def launch(*args):
            tape = _get_current_dispatch_mode()
            with _disable_current_modes():
                result = kernel(*args)
            if tape is not None:
                tape.calls.append((kernel, args, {}, result))
            return result

        return launch if name in ("sample", "convolve", "delta_rule") else kernel


class TapeRecorder:
    def __init__(self, device):
        self.results = []

    def record(self, step):
        with Tape() as tape:
            result = step()
        if result.data_ptr() != step().data_ptr():  # else it is the caller's own buffer
            self.results.append(result)

        def replay():
            for other in self.results:  # graphs share their memory
                other.fill_(torch.nan if other.is_floating_point() else -1)
            tape.replay()
            return result

        return replay


def create_paged(config):
    """On CUDA, it is the real thing. It has the experimental kernels, unless its options name the others."""
    config = replace(config, options={"kernels": "experimental", **config.options})
    if config.device == "cuda":
        return create_engine(config)
    cpu, engine = torch.device("cpu"), PagedEngine
    if config.options["kernels"] == "triton":
        from infercore_torch.proven.engine import ProvenEngine

        engine = ProvenEngine
    return engine(config, cpu, precision_of(config, cpu), TapedKernels(), None if config.group else TapeRecorder)


def paged_registry():
    (spec,) = infercore_torch.infercore_engines()
    return registry_of(replace(spec, create=create_paged))


def paged_options():
    """The arguments of `LLM` for this path. Tests see a GPU only with `--device cuda`."""
    return {"engine": "torch", "registry": paged_registry(), "device": "cuda" if torch.cuda.is_available() else "cpu"}
