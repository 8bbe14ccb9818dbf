"""Comparing torch's tensors."""

import torch

from infercore_torch.packing import unpack_4_bits
from infercore_torch.precision import GROUP

# About three roundings of a number near 1.
TOLERANCES = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2.4e-2}


def assert_close(actual, expected):
    tolerance = TOLERANCES[expected.dtype]
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance, equal_nan=True)


def unpacked(matrix):
    """The float32 weights of a `Packed`, with their padding."""
    if matrix.bits == 8:
        return matrix.codes.float() * matrix.scales[:, None]
    scales, offsets = matrix.scales.permute(2, 1, 0).repeat_interleave(GROUP, 2)
    return (unpack_4_bits(matrix.codes).float() - 8) * scales + offsets
