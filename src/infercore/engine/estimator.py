"""The one estimator: what a model takes at an engine's precision, and how much cache then fits."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from infercore.contract import CacheLayout, Capabilities, Costs, LayerCosts, MemoryPool, Shard
from infercore.engine.block_sizes import BlockSizes
from infercore.engine.config import SHORTEST_USEFUL_CONTEXT, EngineConfig
from infercore.models import DecoderSpec, GatedDeltaNetSpec, LatentAttentionSpec, LayerSpec

# Pools that are allocated ahead are divided for conversations of this length, each with one snapshot.
_USUAL_LENGTH, _STATES_A_CONVERSATION = 2048, 2


@dataclass(frozen=True, kw_only=True)
class Footprint:
    """How an engine holds a model. The sizes are the bytes of one number.

    Attributes:
        weight_size: In a layer's matrices, with its share of any scales.
        table_size: In the embedding and the LM head.
        block_sizes: In each block format that it keeps packed, by name. Any other has one of those two sizes.
        kv_size: In the KV cache.
        state_size: In recurrent state.
        value_multiple: A head's cached values are padded to a multiple of this many.
        block_size: See `CacheLayout`, as for `shares_blocks` and `spare_sequences`.
        trims_windows: Whether it frees what lies behind a window, where `EngineConfig.kept_window` allows that.
        preallocates: Whether each kind of cache has a pool of a fixed size.
    """

    weight_size: float
    table_size: float
    block_sizes: Mapping[str, float] = field(default_factory=dict, hash=False)
    kv_size: int
    state_size: int = 4
    value_multiple: int = 1
    prefill_chunk: int = 256
    block_size: int = 1
    shares_blocks: bool = False
    spare_sequences: int = 0
    trims_windows: bool = False
    preallocates: bool = False

    def chunk(self, config: EngineConfig) -> int:
        """Return the most prompt tokens of a step. An encoder's must hold the longest sequence."""
        return max(self.prefill_chunk, config.max_context) if config.is_encoder else self.prefill_chunk

    def costs(self, spec: DecoderSpec, config: EngineConfig) -> Costs:
        """Return what the model takes. An engine that knows some part better replaces it."""
        table, blocks = int(spec.vocab_size * spec.hidden_size * self.table_size), self._blocks(config)
        head, embedding = (blocks.table(name) if blocks else table for name in ("head", "embedding"))
        head *= not spec.pools
        if spec.head_rows and config.group and not blocks:
            head = head * len(spec.head_rows[config.group.rank]) // spec.vocab_size
        weights = map(blocks.layer, range(spec.n_layers)) if blocks else map(self._weights, spec.layers)
        tokens = min(self.chunk(config) + config.max_sequences, config.max_context * config.max_sequences)
        width = 2 * (max(layer.activation_width for layer in spec.layers) + spec.hidden_size)
        return Costs(
            layer_bytes=0,
            head_bytes=head,
            first_bytes=embedding,
            last_bytes=4 * tokens * spec.output_size,
            tied_bytes=head * (spec.names.head == spec.names.embedding and not spec.head_rows),
            stage_bytes=4 * tokens * width,  # one step's activations
        ).with_layers(self._layer(*each, config) for each in zip(spec.layers, weights, strict=True))

    def capabilities(self, costs: Costs, shard: Shard, config: EngineConfig) -> Capabilities:
        """Size the cache of a stage that can fork and rewind, or raise a ConfigError if the stage does not fit.

        Where it `preallocates` and needs snapshots, there are two pools: positions of windows, and then states.
        A window also holds the current step's positions, for which `costs` has reserved a prefill chunk.
        """
        if blocks := self._blocks(config):
            blocks.report_unpacking(shard, config.quantize)
        layers = [costs.layer(index) for index in shard.layers]
        windows = [layer for layer in layers if layer.window]
        states = [layer for layer in layers if layer.state_bytes and not layer.window]
        pool = MemoryPool(
            capacity=0,
            token_size=sum(layer.token_bytes for layer in layers if not layer.window),
            state_size=sum(layer.state_bytes for layer in layers),
            window=max((layer.window or 0 for layer in windows), default=0),
            window_token_size=sum(layer.token_bytes for layer in windows),
        )
        fixed = costs.stage_memory(shard.layers, shard.n_layers) - pool.state_size
        least, whole = (_sequence(pool, min(config.max_context, n)) for n in (SHORTEST_USEFUL_CONTEXT, 2**31))
        pool = replace(pool, capacity=config.cache_budget(fixed, least, whole, costs.device_memory))
        most = config.max_sequences + self.spare_sequences
        kv_tokens = min(_longest(pool), config.max_context * most)
        pools: tuple[MemoryPool, ...] = (pool,) * bool(windows or states)
        if pools and self.preallocates:
            kv_tokens, pools = self._divided(pool, min(kv_tokens, config.max_context), kv_tokens, most)
        can_go_back = (config.snapshots or not states) and not config.is_encoder
        return Capabilities(
            kv_tokens=kv_tokens,
            prefill_chunk=self.chunk(config),
            whole_prompts=config.is_encoder,
            fork=can_go_back,
            rewind=can_go_back,
            reads_checkpoint=True,
            device=costs.device,
            weight_bytes=sum(layer.read_bytes for layer in layers) + shard.is_last_layer() * costs.head_bytes,
            cache=CacheLayout(
                block_size=self.block_size,
                shares_blocks=self.shares_blocks,
                spare_sequences=self.spare_sequences,
                trimmable_length=0 if states else min((layer.window or 0 for layer in windows), default=None),
                pools=pools,
            ),
        )

    def _blocks(self, config: EngineConfig) -> BlockSizes | None:
        if config.checkpoint is None or not config.checkpoint.block_formats:
            return None
        return BlockSizes(config.checkpoint, self.block_sizes, self.weight_size, self.table_size)

    def _weights(self, layer: LayerSpec) -> LayerCosts:
        return LayerCosts(
            weight_bytes=int(layer.parameters * self.weight_size),
            idle_bytes=int(layer.idle_parameters * self.weight_size),
        )

    def _layer(self, layer: LayerSpec, weights: LayerCosts, config: EngineConfig) -> LayerCosts:
        mixer = layer.mixer
        if isinstance(mixer, GatedDeltaNetSpec):
            return replace(weights, state_bytes=mixer.state_size * self.state_size)
        if isinstance(mixer, LatentAttentionSpec):
            token, window = mixer.key_size * self.kv_size, None
        elif mixer.kv_source is None and not mixer.is_bidirectional:
            token = mixer.kv_heads * (2 * mixer.head_dim + -mixer.head_dim % self.value_multiple) * self.kv_size
            window = config.kept_window(mixer)
        else:
            return weights
        if self.trims_windows and window:
            ends = 2 * self.block_size * token  # a window begins and ends inside a block
            return replace(
                weights, token_bytes=token, window=window, state_bytes=ends, reserved_bytes=self.prefill_chunk * token
            )
        unfilled = self.block_size * config.max_sequences if self.block_size > 1 else 0
        return replace(weights, token_bytes=token, reserved_bytes=unfilled * token)

    def _divided(
        self, pool: MemoryPool, context: int, most_tokens: int, most_sequences: int
    ) -> tuple[int, tuple[MemoryPool, ...]]:
        """Room for one whole context comes first, and the rest is for conversations of the usual length."""
        usual, rest = min(context, _USUAL_LENGTH), pool.capacity - _sequence(pool, context)
        conversation = pool.token_size * usual + _STATES_A_CONVERSATION * pool.state_of(usual)
        states = min(_STATES_A_CONVERSATION * rest // conversation, _STATES_A_CONVERSATION * most_sequences)
        rest -= states * pool.state_of(usual)
        kv_tokens = min(context + rest // pool.token_size, most_tokens) if pool.token_size else most_tokens
        window = MemoryPool(
            capacity=0, state_size=2 * self.block_size * bool(pool.window), window=pool.window, window_token_size=1
        )
        positions = window.state_of(context) + states * window.state_of(usual)
        return kv_tokens, (replace(window, capacity=positions), MemoryPool(capacity=1 + states, state_size=1))


def _sequence(pool: MemoryPool, length: int) -> int:
    return pool.token_size * length + pool.state_of(length)


def _longest(pool: MemoryPool) -> int:
    if _sequence(pool, pool.window) > pool.capacity:
        return (pool.capacity - pool.state_size) // (pool.token_size + pool.window_token_size)
    return (pool.capacity - pool.state_of(pool.window)) // pool.token_size if pool.token_size else 2**62
