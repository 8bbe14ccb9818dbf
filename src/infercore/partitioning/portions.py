"""What part of each layer's costs falls to one member of a group."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from infercore.contract import Costs, LayerCosts
from infercore.models import AttentionSpec, DecoderSpec, GatedDeltaNetSpec, LayerSpec
from infercore.models.slices import Slicer, head_rows, slice_of

_MIXER = ("qkv", "gate", "rates", "query_up", "key_up", "value_up", "attention_out")
_PADDING = 1.01  # an engine pads each narrower matrix anew


@dataclass(frozen=True)
class Portion:
    """Parts of the whole layer's `weights` and `cache`, and of what a token reads: in its `mixer` and its `ffn`."""

    weights: float
    cache: float
    mixer: float
    ffn: float
    exchanges: int = 2

    def of(self, whole: LayerCosts) -> LayerCosts:
        return replace(
            whole,
            weight_bytes=math.ceil(whole.weight_bytes * self.weights),
            idle_bytes=int(whole.idle_bytes * self.weights),
            reserved_bytes=math.ceil(whole.reserved_bytes * self.cache),
            token_bytes=math.ceil(whole.token_bytes * self.cache),
            state_bytes=math.ceil(whole.state_bytes * self.cache),
        )


@dataclass(frozen=True)
class Slice:
    """A member's portion of each layer, and of the LM head."""

    layers: tuple[Portion, ...]
    head: float

    def of(self, whole: Costs) -> Costs:
        layers = (portion.of(whole.layer(index)) for index, portion in enumerate(self.layers))
        return replace(whole.with_layers(layers), head_bytes=math.ceil(whole.head_bytes * self.head), tied_bytes=0)


class Portions:
    """Cuts a model as its members would. Without a `spec`, each has just its share of everything."""

    def __init__(self, n_layers: int, spec: DecoderSpec | None = None, block: int = 1) -> None:
        self._n_layers, self._spec, self._block = n_layers, spec, block
        places: dict[LayerSpec, int] = {}
        self._kinds = [places.setdefault(layer, len(places)) for layer in (spec.layers if spec else ())]
        self._distinct = list(places)
        self.slices = lru_cache(1024)(self._slices)

    def _slices(self, shares: tuple[int, ...]) -> Sequence[Slice]:
        """Return each member's."""
        if self._spec is None:
            parts = [share / sum(shares) for share in shares]
            return [Slice((Portion(part, part, part / 2, part / 2),) * self._n_layers, part) for part in parts]
        slices, vocabulary = [], self._spec.vocab_size
        for rank, rows in enumerate(head_rows(vocabulary, shares)):
            distinct = [_portion(layer, Slicer(rank, shares, self._block)) for layer in self._distinct]
            slices.append(Slice(tuple(distinct[kind] for kind in self._kinds), len(rows) / vocabulary))
        return slices


def _portion(whole: LayerSpec, slicer: Slicer) -> Portion:
    own = slice_of(whole, slicer).spec
    read = whole.parameters - whole.idle_parameters
    mixer = sum(math.prod(own.shapes[name]) for name in filter(own.names.parts, _MIXER))
    ffn: float = own.parameters - own.idle_parameters - mixer
    if (experts := own.ffn.experts) and experts.dealt:
        # A token's experts fall unevenly, and all wait for the member that has the most. This is the expected excess.
        part, count = len(experts.dealt) / experts.count, experts.count
        variance = experts.chosen * part * (1 - part) * (count - experts.chosen) / (count - 1)
        busiest = experts.chosen * part + math.sqrt(variance * math.log(len(slicer.shares)))
        ffn += (busiest - (len(experts.dealt) - experts.idle)) * own.hidden_size * (own.ffn.in_size + own.ffn.size)
    weights, exchanges = _PADDING * _held(own) / _held(whole), 2 + bool(own.names.experts_norm)
    return Portion(weights, _cached(own) / _cached(whole), mixer / read, ffn / read, exchanges)


def _held(layer: LayerSpec) -> int:
    """A measure of its memory. A router is whole on every member, and in floats beside weights of as few as 4 bits."""
    return layer.parameters + (32 // 4 - 1) * math.prod(layer.shapes["router"])


def _cached(layer: LayerSpec) -> int:
    """A measure of its cache. That of latent attention is the same for any number of heads."""
    mixer = layer.mixer
    if isinstance(mixer, AttentionSpec):
        return mixer.kv_heads
    return mixer.state_size if isinstance(mixer, GatedDeltaNetSpec) else 1
