"""Compiles every Triton kernel to a GPU's machine code, with no GPU, and prints what each one needs as JSON lines.

Usage: compile_kernels.py CAPABILITY DTYPE SHAPE [BLOCK_FORMAT | ATTENTION ...]. The kernels' own launchers choose the
tiles and the options. The block formats take the three sizes of tile in turn.
"""

import json
import re
import subprocess
import sys
from functools import partial
from itertools import cycle
from tempfile import NamedTemporaryFile
from types import SimpleNamespace

import torch
from triton import knobs
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

from infercore.models import AttentionSpec, ExpertsSpec, GatedDeltaNetSpec, MlpSpec, NormSpec
from infercore_torch.delta_rule import DeltaRule
from infercore_torch.ggml import SCHEMES
from infercore_torch.kernels import PAGE_SIZE, Layout, Runs, Tiles
from infercore_torch.kernels.fused import Fused
from infercore_torch.kernels.tuning import Chip
from infercore_torch.matmul import RoutingRule
from infercore_torch.mixers import AbsorbedSpec, kv_parts
from infercore_torch.packing import Packed
from infercore_torch.planes import FLOATS, INT4, INT8, PlanarMatrix, Planes
from infercore_torch.proven import noise, packed
from infercore_torch.proven.kernels import ProvenKernels
from infercore_torch.weights import HeadNorms, Norm

# Hidden size, heads, key heads, head size, and whether it is like Llama or like GPT-2.
SHAPES = {
    "llama-8b": (4096, 32, 8, 128, True),
    "smollm2": (960, 15, 5, 64, True),
    "gpt2": (768, 12, 12, 64, False),
    "odd-heads": (3072, 32, 32, 96, True),
    "wide-heads": (2560, 8, 4, 256, True),
}
ATTENTION = {
    "gpt-oss": AttentionSpec(heads=64, kv_heads=8, head_dim=64, scale=0.125, window=128),
    "gemma4": AttentionSpec(heads=32, kv_heads=4, head_dim=512, scale=1),
    "gemma4-shared": AttentionSpec(heads=8, kv_heads=1, head_dim=512, scale=1, kv_source=0),
    "glm": AbsorbedSpec(heads=20, kv_heads=1, head_dim=576, value_dim=512, scale=0.06),
    "deepseek": AbsorbedSpec(heads=128, kv_heads=1, head_dim=576, value_dim=512, scale=0.1),
}

BLOCK_BYTES = {"Q4_0": 18, "Q5_0": 22, "Q8_0": 34, "Q4_K": 144, "Q5_K": 176, "Q6_K": 210, "IQ4_NL": 18, "IQ4_XS": 136}
BLOCK_BYTES |= {"MXFP4": 17}


def registers_and_spills(cubin):
    """A thread's registers, and the bytes of its stack, which holds those that did not fit."""
    with NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        usage = subprocess.check_output([knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return dict(
        zip(("registers", "spilled"), map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()), strict=True)
    )


def compile_instead_of_launching(capability):
    target = GPUTarget("cuda", capability, 32)
    driver.set_active(
        SimpleNamespace(get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target)
    )
    run = JITFunction.run

    def compile_only(self, *arguments, grid, warmup, **options):
        kernel = run(self, *arguments, grid=grid, warmup=True, **options)
        ptx = kernel.asm["ptx"]
        facts = {"shared": kernel.metadata.shared, "code": len(kernel.asm["cubin"]), "tensor_cores": "mma" in ptx}
        facts |= registers_and_spills(kernel.asm["cubin"])
        print(json.dumps({"name": kernel.name, "approximate_log": "lg2.approx" in ptx, **facts}))

    JITFunction.run = compile_only


def launch_planar(fused, dtype, name, rows, hidden):
    scheme = SCHEMES[name]
    inputs = hidden + -hidden % scheme.size
    blocks = torch.empty(hidden * inputs // scheme.size, BLOCK_BYTES[name], dtype=torch.uint8, device="meta")
    planes = Planes._make(
        None if each is None else each.new_empty(hidden, each.numel() // hidden)
        for each in Planes.of(scheme, scheme.split(blocks))
    )
    fused.matmul(PlanarMatrix(scheme, planes, inputs), None, None)(
        torch.empty(rows, inputs, dtype=dtype, device="meta")
    )


def meta(*shape, dtype):
    return torch.empty(shape, dtype=dtype, device="meta")


def launch_attention(fused, dtype, spec, *, is_rotated=True, has_sinks=False, counts=(1, 256)):
    """With a count of 1 tile the context is split, and with 256 it is whole."""
    floats, words = partial(meta, dtype=torch.float32), partial(meta, dtype=torch.int32)
    cache = meta(9, kv_parts(spec) or 2, spec.kv_heads, PAGE_SIZE, spec.head_dim, dtype=dtype)
    for tile_size in fused.tile_sizes(spec, cache):
        for tiles in counts:
            qkv = meta(tiles * tile_size, spec.qkv_size, dtype=dtype)
            layout = Layout(words(len(qkv), 3), (Tiles(words(tiles, 2), tile_size),), words(65, 512))
            fused.attend(qkv, cache, layout, spec, floats(spec.heads) if has_sinks else None)
    rotary, norms = (
        floats(99, 2, spec.head_dim // 2),
        HeadNorms(floats(spec.heads + spec.kv_heads, spec.head_dim), 1e-6),
    )
    fused.rotate_and_store(qkv, cache, layout, *((rotary, norms) if is_rotated else (None, None)), spec)


def launch_all(fused, dtype, hidden, heads, kv_heads, head_dim, is_llama):
    empty, floats, words = partial(meta, dtype=dtype), torch.float32, torch.int32
    gain = empty(hidden, dtype=floats)
    norm = Norm(NormSpec("rms" if is_llama else "layer", 1e-5), gain, None if is_llama else gain, dtype)
    for update in (None, empty(2, hidden)):
        fused.add_norm(empty(2, hidden, dtype=floats), update, norm)
    for activation in ("silu", "gelu", "gelu_tanh", "relu"):
        fused.activate(empty(2, 8 * hidden), MlpSpec(size=4 * hidden, activation=activation, gated=is_llama))
    window = 1024 if head_dim == 256 or not is_llama else None  # so that both forms are compiled
    spec = AttentionSpec(heads=heads, kv_heads=kv_heads, head_dim=head_dim, scale=head_dim**-0.5, window=window)
    launch_attention(fused, dtype, spec, is_rotated=is_llama)
    codes, mlp = (
        partial(empty, dtype=torch.uint8),
        MlpSpec(size=hidden // 2, activation="silu" if is_llama else "swiglu_oai", gated=True),
    )
    int8 = PlanarMatrix(INT8, Planes(codes(hidden, hidden), scales=empty(hidden, 1)), hidden)
    int4 = PlanarMatrix(INT4, Planes(codes(hidden, hidden // 2), scales=empty(hidden, hidden // 32)), hidden)
    experts = PlanarMatrix(FLOATS, Planes(empty(8 * hidden, hidden)), hidden, experts=8)
    for rows in (1, 64, 1024):
        fused.matmul(int8, empty(hidden), None)(empty(rows, hidden))
        fused.matmul(int4, None, mlp)(empty(rows, hidden))
        routing = fused.route(
            empty(rows, 8, dtype=floats), RoutingRule(ExpertsSpec(count=8, chosen=2, renormalise=True))
        )
        fused.combine(fused.matmul(experts, None, mlp)(empty(rows, hidden), routing), routing)
        packed.multiply(Packed(empty(hidden, hidden, dtype=torch.int8), empty(hidden)), empty(rows, hidden))
        packed.multiply(Packed(codes(hidden, hidden // 2), empty(hidden // 64, hidden, 2)), empty(rows, hidden))
    noise.perturb(empty(2, 128_256, dtype=floats), empty(2, dtype=floats), empty(2, dtype=torch.int64))
    fused.sample(empty(2, 128_256), empty(99, dtype=words), 2)
    net = GatedDeltaNetSpec(key_heads=16, value_heads=32, key_dim=128, value_dim=128, conv_size=4)  # Qwen3.5's
    rule = DeltaRule(net, empty(4, net.qkv_size, dtype=floats), empty(32, dtype=floats), empty(32, dtype=floats))
    runs = Runs(empty(2, 4, dtype=words), empty(2, 4, dtype=words), empty(4, 2, dtype=words))
    convolved = fused.convolve(empty(99, net.qkv_size), empty(9, 3, net.qkv_size, dtype=floats), runs, rule)
    mixed = fused.delta_rule(convolved, empty(99, 64, dtype=floats), empty(9, 32, 128, 128, dtype=floats), runs, rule)
    fused.gated_norm(mixed, empty(99, 32 * 128), Norm(NormSpec("rms", 1e-6), empty(128, dtype=floats), None, dtype))


if __name__ == "__main__":
    capability, dtype, shape, *others = sys.argv[1:]
    compile_instead_of_launching(int(capability))
    fused = Fused(Chip(132, overlaps=capability == "90", is_roomy=capability == "90", cublas_rows=2))
    launch_all(fused, getattr(torch, dtype), *SHAPES[shape])
    _, heads, kv_heads, head_dim, is_llama = SHAPES[shape]
    spec = AttentionSpec(heads=heads, kv_heads=kv_heads, head_dim=head_dim, scale=head_dim**-0.5)
    launch_attention(ProvenKernels(Chip(132)), getattr(torch, dtype), spec, is_rotated=is_llama)
    for name, rows in zip(filter(SCHEMES.get, others), cycle((1, 64, 1024))):
        launch_planar(fused, getattr(torch, dtype), name, rows, SHAPES[shape][0])
    for name in filter(ATTENTION.get, others):
        spec = ATTENTION[name]
        is_rotated, has_sinks = not isinstance(spec, AbsorbedSpec), name == "gpt-oss"
        launch_attention(fused, getattr(torch, dtype), spec, is_rotated=is_rotated, has_sinks=has_sinks, counts=[1])
