"""Programmatic dependent launch: a kernel starts while the one before it still runs, and then waits for its results.

A decoding step is hundreds of kernels of a few microseconds each, so the gaps between them count. Before
`await_inputs`, a kernel may write nothing, and may read only what no kernel of the pass writes.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def await_inputs(overlaps: tl.constexpr) -> None:
    if overlaps:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def prefetch(addresses: tl.tensor) -> None:
    """Bring the line at each address into the L2 cache."""
    tl.inline_asm_elementwise("prefetch.global.L2 [$1]; // $0", "=r,l", [addresses], tl.int32, is_pure=False, pack=1)
