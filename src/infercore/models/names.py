"""Where a checkpoint keeps each weight, and how that differs from the one layout that engines read."""

from collections.abc import Container, Iterator
from dataclasses import dataclass, field

from infercore.contract import Shard

NORMS = ("attention_norm", "query_norm", "key_norm", "attention_post_norm", "mlp_norm", "mlp_post_norm")
MATRICES = ("qkv", "attention_out", "router", "mlp_in", "mlp_out")
OF_EACH_EXPERT = ("mlp_in", "mlp_out")


@dataclass(frozen=True)
class Stored:
    """The tensor `{name}.weight`, and perhaps `{name}.bias`. `{layer}` and `{expert}` stand for indexes.

    Attributes:
        transposed: Whether a matrix is stored as `[in, out]`, and not as `[out, in]`.
        order: For each row of the layout, the stored row that it is. None keeps them as they are.
        offset: Is added to a norm's stored gain.
    """

    name: str
    bias: bool = False
    transposed: bool = False
    order: tuple[int, ...] | None = field(default=None, kw_only=True)
    offset: float = field(default=0, kw_only=True)


@dataclass(frozen=True, kw_only=True)
class WeightNames:
    """The checkpoint's name for each weight. `DecoderSpec` says what each does.

    Attributes:
        positions: A learned table that is added to the embedding.
        qkv: The query, key and value projections, or one that holds them in that order.
        mlp_in: The gate, if there is one, and the up projection, or one that holds them in that order.
        head: The same as `embedding` when the two are tied.
        optional_prefix: What a checkpoint that was saved without its head leaves off every name.
    """

    embedding: Stored
    positions: Stored | None = None
    attention_norm: Stored
    qkv: tuple[Stored, ...]
    query_norm: Stored | None = None
    key_norm: Stored | None = None
    attention_out: Stored
    attention_post_norm: Stored | None = None
    mlp_norm: Stored | None
    router: Stored | None = None
    mlp_in: tuple[Stored, ...]
    mlp_out: Stored
    mlp_post_norm: Stored | None = None
    final_norm: Stored
    head: Stored
    optional_prefix: str = ""

    def parts(self, name: str) -> tuple[Stored, ...]:
        """The stored tensors that make up one of these weights. There are none if the model lacks it."""
        stored = getattr(self, name)
        return stored if isinstance(stored, tuple) else () if stored is None else (stored,)

    def tensors(self, shard: Shard, experts: int, present: Container[str]) -> list[str]:
        """Return the name of every tensor that `shard` reads, of a checkpoint with the tensors `present`."""
        names = []
        for part, stem in self._stems(shard, experts):
            weight, bias, *of_packed = (
                self.as_stored(f"{stem}.{kind}", present) for kind in ("weight", "bias", "scales", "biases")
            )
            names += [weight, *[bias] * part.bias, *(name for name in of_packed if name in present)]
        return list(dict.fromkeys(names))

    def as_stored(self, name: str, present: Container[str]) -> str:
        """Return the name under which a checkpoint with the tensors `present` has this one."""
        short = name.removeprefix(self.optional_prefix)
        return short if short in present else name

    def _stems(self, shard: Shard, experts: int) -> Iterator[tuple[Stored, str]]:
        ends = ("embedding", "positions") * shard.is_first_layer() + ("final_norm", "head") * shard.is_last_layer()
        yield from ((part, part.name) for name in ends for part in self.parts(name))
        for layer in shard.layers:
            for name in (*NORMS, *MATRICES):
                for expert in range(max(experts, 1) if name in OF_EACH_EXPERT else 1):
                    yield from ((part, part.name.format(layer=layer, expert=expert)) for part in self.parts(name))
