"""Estimates how large a matrix's inputs are from the weights alone, so that rounding can spare those that matter.

A few channels of a language model carry most of its activations. Finding them with a text would take every earlier
layer, which a node does not have. But training leaves marks on the weights that read them. The exponents were fitted to
SmolLM2's activations. An estimate only steers the choice among similar scales, so a wrong one costs little.
"""

import numpy as np

from infercore.contract import Array
from infercore.models import AttentionSpec, LayerSpec

_LEAST, _MOST = 0.1, 30  # times the median input
_FLOOR = 0.25  # of the median's importance, which every input has besides its own


def input_importance(name: str, layer: LayerSpec | None, weight: Array, gain: Array | None) -> Array:
    """Return the mean square of each input, up to a factor. `gain` is that of the norm before the matrix."""
    size = gain = np.ones(weight.shape[1], np.float32) if gain is None else _relative(gain)
    if name == "qkv" and layer and isinstance(mixer := layer.mixer, AttentionSpec) and mixer.kv_source is None:
        size = gain**0.5 * _lengths(weight[-mixer.kv_size :]) ** -1.5  # the values' weights are small for large inputs
    elif name in ("mlp_in", "shared_in") and layer and layer.ffn.gated:
        size = gain**0.4 * _lengths(weight[len(weight) // 2 :]) ** -3  # and so are the up projection's
    size = size.clip(_LEAST, _MOST)
    if name in ("mlp_out", "shared_out"):  # a neuron with huge activations has a few huge weights
        size = _relative(_largest(weight)).clip(_LEAST, _MOST) ** 1.5
    importance: Array = size**2 + _FLOOR
    return importance


def _pieces(weight: Array) -> list[Array]:
    """So that no more than a few rows are ever held as float32."""
    return np.array_split(weight, max(len(weight) // 256, 1))


def _lengths(weight: Array) -> Array:
    squares = [np.square(rows, dtype=np.float32).sum(0) for rows in _pieces(weight)]
    return _relative(np.sqrt(np.sum(squares, axis=0)))


def _largest(weight: Array) -> Array:
    largest: Array = np.max([np.abs(rows.astype(np.float32)).max(0) for rows in _pieces(weight)], axis=0)
    return largest


def _relative(values: Array) -> Array:
    """Magnitudes over their median. Damaged weights count as 0 here, and are found when they run."""
    sizes = np.nan_to_num(np.abs(values), posinf=0)
    relative: Array = np.maximum(sizes / (np.median(sizes) or 1), 1e-3)
    return relative
