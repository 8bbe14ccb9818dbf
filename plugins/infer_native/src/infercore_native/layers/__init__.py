"""The kinds of layer. Each has a module here, and a C file whose structure it fills in."""

from infercore.models import AttentionSpec, GatedDeltaNetSpec, LatentAttentionSpec, LayerSpec
from infercore_native.layers.attention import Attention
from infercore_native.layers.delta_net import GatedDeltaNet
from infercore_native.layers.latent_attention import LatentAttention
from infercore_native.layers.mixer import Mixer, Settings

__all__ = ["Mixer", "Settings", "mixer_of"]

_MIXERS: dict[type, type[Mixer]] = {
    AttentionSpec: Attention,
    LatentAttentionSpec: LatentAttention,
    GatedDeltaNetSpec: GatedDeltaNet,
}


def mixer_of(layer: LayerSpec, settings: Settings) -> Mixer:
    return _MIXERS[type(layer.mixer)](layer.mixer, settings)
