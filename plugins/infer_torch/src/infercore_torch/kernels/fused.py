"""The Triton kernels, as one implementation of `Kernels`. Importing this module imports Triton."""

import os
from functools import partial

from infercore_torch.kernels.activation import activate
from infercore_torch.kernels.attention import attend, tile_sizes
from infercore_torch.kernels.convolution import convolve
from infercore_torch.kernels.delta_net import delta_rule
from infercore_torch.kernels.matmul import TiledMatmul
from infercore_torch.kernels.norm import add_norm, gated_norm
from infercore_torch.kernels.rope import rotate_and_store
from infercore_torch.kernels.routing import combine, route
from infercore_torch.kernels.sampling import sample
from infercore_torch.kernels.tuning import Chip

# Fused multiply-adds are Triton's default, but release 3.9 warns unless they are asked for.
os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")


class Fused:
    def __init__(self, chip: Chip) -> None:
        self.add_norm, self.activate = partial(add_norm, chip), partial(activate, chip)
        self.rotate_and_store, self.attend = partial(rotate_and_store, chip), partial(attend, chip)
        self.tile_sizes, self.matmul = partial(tile_sizes, chip), partial(TiledMatmul, chip)
        self.route, self.combine = partial(route, chip), partial(combine, chip)
        self.convolve, self.delta_rule, self.gated_norm, self.sample = convolve, delta_rule, gated_norm, sample
