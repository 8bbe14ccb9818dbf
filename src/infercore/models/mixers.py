"""The kinds of mixer, by which a position reads earlier ones, as data."""

from dataclasses import dataclass

from infercore.models.rope import QueryScaling, Rotary


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    """Grouped-query attention. `scale` multiplies the scores, and `rotary` is its RoPE, if it has any.

    With a sliding `window`, a position sees only that many, counting itself. If the layer has a `gate`, the heads'
    results are multiplied by its sigmoid before `attention_out`. If it has `sinks`, each head's softmax has that one
    more score, which is not scaled and has no value.

    Attributes:
        value_norm: Whether each value head has an RMS norm without a gain.
        kv_source: The earlier layer whose cached keys and values this one reads. Then `qkv` gives only queries.
            The two layers have the same heads, RoPE and window.
        is_bidirectional: Each position sees its whole sequence, which is then one row, so nothing need be cached.
            Such a layer has no RoPE, window or shared heads.
    """

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    rotary: Rotary | None = None
    window: int | None = None
    value_norm: bool = False
    kv_source: int | None = None
    query_scaling: QueryScaling | None = None
    is_bidirectional: bool = False

    @property
    def query_size(self) -> int:
        return self.heads * self.head_dim

    @property
    def kv_size(self) -> int:
        return self.kv_heads * self.head_dim

    @property
    def qkv_size(self) -> int:
        """The width of the query, key and value projections together."""
        return self.query_size + 2 * self.kv_size * (self.kv_source is None)

    @property
    def output_size(self) -> int:
        """The width of all the heads' results."""
        return self.query_size


@dataclass(frozen=True, kw_only=True)
class LatentAttentionSpec:
    """Multi-head latent attention. A position's cache is one key of `key_size`, which all the heads share.

    1. `qkv` gives the queries, and then that key: `rope_dim` numbers, and the latent of `kv_rank`.
       With a `query_rank`, it gives that many numbers in place of the queries, which are `query_up(query_norm(those))`.
    2. The latent goes through `key_norm`. Both norms are RMS norms with this `epsilon`.
    3. Each query head is `rope_dim` numbers and then `nope_dim`. RoPE turns the first part, as it does the key's.
       The head's own `[kv_rank, nope_dim]` rows of `key_up` multiply the second, so the query has `key_size` too.
    4. The values are the latents. The head's own `[value_dim, kv_rank]` rows of `value_up` multiply its result.
    """

    heads: int
    query_rank: int
    kv_rank: int
    nope_dim: int
    value_dim: int
    scale: float
    rotary: Rotary
    epsilon: float

    @property
    def rope_dim(self) -> int:
        return 2 * len(self.rotary.frequencies)

    @property
    def key_size(self) -> int:
        return self.rope_dim + self.kv_rank

    @property
    def query_size(self) -> int:
        """The width of all the heads' queries, before `key_up`."""
        return self.heads * (self.rope_dim + self.nope_dim)

    @property
    def qkv_size(self) -> int:
        return (self.query_rank or self.query_size) + self.key_size

    @property
    def output_size(self) -> int:
        """The width of all the heads' results."""
        return self.heads * self.value_dim


@dataclass(frozen=True, kw_only=True)
class GatedDeltaNetSpec:
    """Linear attention by the gated delta rule. Its cache is a float32 state of a fixed size, which cannot be cut.

    1. Each channel of `qkv` is convolved over its last `conv_size` positions by `conv`, and goes through SiLU.
    2. Each query and key head is divided by `sqrt(sum(x**2) + 1e-6)`, and the query by `sqrt(key_dim)` too.
       Consecutive value heads share a query and key head, or if `is_tiled`, those that are `key_heads` apart do.
    3. `rates` gives `b` for each value head, and then `a`. The head's state `S` is `[key_dim, value_dim]`, at first 0:
       `S *= exp(-exp(decay_log) * softplus(a + decay_bias))`, and `S += outer(k, sigmoid(b) * (v - k @ S))`.
    4. The head's result `q @ S` has an RMS norm with the gain `state_norm`, and is multiplied by the SiLU of `gate`.
    """

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_size: int
    is_tiled: bool = False

    @property
    def qkv_size(self) -> int:
        """The width of the query, key and value projections together."""
        return 2 * self.key_heads * self.key_dim + self.output_size

    @property
    def output_size(self) -> int:
        """The width of all the heads' results."""
        return self.value_heads * self.value_dim

    @property
    def state_size(self) -> int:
        """How many numbers a sequence keeps: each head's state, and the convolution's earlier inputs."""
        return self.output_size * self.key_dim + (self.conv_size - 1) * self.qkv_size
