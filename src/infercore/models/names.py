"""Where a checkpoint keeps each weight, and how that differs from the one layout that engines read."""

from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass, field, fields, replace

from infercore.contract import Array, Shard

NORMS = (
    *("attention_norm", "query_norm", "key_norm", "attention_post_norm", "mlp_norm", "mlp_post_norm"),
    *("router_norm", "experts_norm", "experts_post_norm", "shared_post_norm", "input_norm", "input_post_norm"),
)
MATRICES = (
    *("qkv", "gate", "rates", "query_up", "key_up", "value_up", "attention_out"),
    *("router", "mlp_in", "mlp_out", "shared_in", "shared_out", "shared_gate"),
    *("input_projection", "input_gate", "input_out"),
)
OF_A_LAYER = (
    *(*NORMS, *MATRICES, "conv", "decay_log", "decay_bias", "state_norm"),
    *("sinks", "choice_bias", "expert_scales", "layer_scale"),
)
TABLES = ("embedding", "positions", "token_types")
OF_EACH_EXPERT = ("mlp_in", "mlp_out")
LARGE = tuple(name for name in MATRICES if name not in ("rates", "router", "shared_gate"))
"""The matrices that engines quantise. The others are small, and each of their outputs steers many more."""

# By role, what follows a weight's whole name, or with a dot, the name of its module.
_CODES = {"weight": "", "packed": "_packed", "blocks": "_blocks", "qweight": ".qweight"}
_COMPANIONS = {
    "scales": ("_scale_inv", "_scale", "_scales", ".scales"),
    "zeros": ("_zero_point", ".qzeros"),
    "groups": ("_g_idx", ".g_idx"),
    "offsets": (".biases",),
}


@dataclass(frozen=True)
class Stored:
    """The tensor `{name}.weight`, and perhaps `{name}.bias`. `{layer}` and `{expert}` stand for indexes.

    Attributes:
        transposed: Whether a matrix is stored as `[in, out]`, and not as `[out, in]`.
        order: For each row of the layout, the stored row that it is. None keeps them as they are.
        offset: Is added to a norm's stored gain.
        rows: How many rows are stored, if `order` takes only some.
        suffix: Follows `name`. It is empty for a tensor that belongs to no module of its own.
        convert: Turns the stored numbers of a vector into the layout's. Only a checkpoint format may set it.
        factor: Multiplies a norm's stored gain.
        bias_suffix: Follows `name` for the bias.
        stacked: Whether the tensor, like its bias, has a first dimension for the experts.
        transposed_heads: After `order`, the rows are this many matrices, each of which is stored transposed.
        by_head: Whether a matrix is stored with a first dimension for the heads.
        alternatives: Where else a checkpoint may keep it. The first that is there is read.
    """

    name: str
    bias: bool = False
    transposed: bool = False
    order: tuple[int, ...] | None = field(default=None, kw_only=True)
    offset: float = field(default=0, kw_only=True)
    # The repr of a `WeightNames` keys the folders of converted weights. So further fields stay out of it.
    rows: int | None = field(default=None, kw_only=True, repr=False)
    suffix: str = field(default=".weight", kw_only=True, repr=False)
    convert: Callable[[Array], Array] | None = field(default=None, kw_only=True, repr=False)
    factor: float = field(default=1, kw_only=True, repr=False)
    bias_suffix: str = field(default=".bias", kw_only=True, repr=False)
    stacked: bool = field(default=False, kw_only=True, repr=False)
    transposed_heads: int = field(default=0, kw_only=True, repr=False)
    by_head: bool = field(default=False, kw_only=True, repr=False)
    alternatives: tuple["Stored", ...] = field(default=(), kw_only=True, repr=False, compare=False)

    def at(self, layer: int | None, expert: int | None) -> "Stored":
        """Return it with the indexes in its name."""
        return replace(self, name=self.name.format(layer=layer, expert=expert))


class _Names:
    def parts(self, name: str) -> tuple[Stored, ...]:
        """The stored tensors that make up one of these weights. There are none if the model lacks it."""
        stored = getattr(self, name, None) if name in OF_A_LAYER else getattr(self, name)
        return stored if isinstance(stored, tuple) else () if stored is None else (stored,)


@dataclass(frozen=True, kw_only=True)
class LayerNames(_Names):
    """The checkpoint's name for each weight of a layer. Its mixer and its feed-forward network say what each does.

    Attributes:
        attention_norm: The norm before the mixer, of whatever kind that is, as `attention_out` is its last matrix.
        qkv: The query, key and value projections, or one that holds them in that order.
        mlp_in: The gate, if there is one, and the up projection, or one that holds them in that order.
        shared_in: The same for a shared expert.
    """

    attention_norm: Stored
    qkv: tuple[Stored, ...]
    query_norm: Stored | None = None
    key_norm: Stored | None = None
    gate: Stored | None = None
    rates: tuple[Stored, ...] = ()
    conv: Stored | None = None
    decay_log: Stored | None = None
    decay_bias: Stored | None = None
    state_norm: Stored | None = None
    query_up: Stored | None = None
    key_up: Stored | None = None
    value_up: Stored | None = None
    sinks: Stored | None = None
    attention_out: Stored
    attention_post_norm: Stored | None = None
    mlp_norm: Stored | None
    router: Stored | None = None
    choice_bias: Stored | None = None
    expert_scales: Stored | None = None
    mlp_in: tuple[Stored, ...]
    mlp_out: Stored
    shared_in: tuple[Stored, ...] = ()
    shared_out: Stored | None = None
    shared_gate: Stored | None = None
    router_norm: Stored | None = None
    experts_norm: Stored | None = None
    experts_post_norm: Stored | None = None
    shared_post_norm: Stored | None = None
    mlp_post_norm: Stored | None = None
    input_projection: Stored | None = None
    input_norm: Stored | None = None
    input_gate: Stored | None = None
    input_out: Stored | None = None
    input_post_norm: Stored | None = None
    layer_scale: Stored | None = None


@dataclass(frozen=True, kw_only=True)
class WeightNames(_Names):
    """The checkpoint's name for the weights at the model's two ends, and the short form of `LayerNames`.

    Attributes:
        positions: A learned table that is added to the embedding.
        token_types: Another, whose row 1 is added from a `Row.second_segment` on, and whose row 0 is before that.
        layer_embedding: A table with each layer's input for each token. See `LayerSpec`.
        head: The same as `embedding` when the two are tied.
        optional_prefix: What a checkpoint that was saved without its head leaves off every name.
        wrapped_prefix: What a multimodal checkpoint has in place of `optional_prefix`.
        outer_prefix: What another kind of multimodal checkpoint has before every whole name.
        tied_head: The name of a tied head. A checkpoint may have the one matrix under it, and not as `embedding`.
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
    wrapped_prefix: str = field(default="", repr=False)
    outer_prefix: str = field(default="", repr=False)
    layer_embedding: Stored | None = field(default=None, repr=False)
    token_types: Stored | None = field(default=None, repr=False)
    tied_head: str = field(default="", repr=False, compare=False)

    @property
    def of_layer(self) -> LayerNames:
        return LayerNames(**{each.name: getattr(self, each.name) for each in fields(self) if each.name in OF_A_LAYER})

    def tensors(self, shard: Shard, experts: int, present: Container[str]) -> list[str]:
        """The same as `DecoderSpec.tensors`, in the short form."""
        return self.tensors_of(shard, dict.fromkeys(shard.layers, (self.of_layer, experts)), present)

    def tensors_of(
        self, shard: Shard, layers: Mapping[int, tuple[LayerNames, int]], present: Container[str]
    ) -> list[str]:
        """The same, given the names and the number of experts of each of the shard's layers."""
        ends = TABLES * shard.is_first_layer() + ("final_norm", "head") * shard.is_last_layer()
        ends += ("embedding", "layer_embedding") * bool(self.layer_embedding)
        parts = [self.chosen(part, None, None, present) for name in ends for part in self.parts(name)]
        for index, (names, experts) in layers.items():
            for name in OF_A_LAYER:
                for expert in range(max(experts, 1) if name in OF_EACH_EXPERT else 1):
                    parts += (self.chosen(part, index, expert, present) for part in names.parts(name))
        return list(dict.fromkeys(name for part in parts for name in self._of(part, present)))

    def chosen(self, part: Stored, layer: int | None, expert: int | None, present: Container[str]) -> Stored:
        """Return the part, or the first of its alternatives that the checkpoint has, with the indexes in its name."""
        if part.alternatives:
            for each in (each.at(layer, expert) for each in (part, *part.alternatives)):
                if self._codes(each, present):
                    return each
        return part.at(layer, expert)

    def stored(self, part: Stored, present: Container[str]) -> dict[str, str]:
        """Return a part's tensors by role, but not its bias: its floats or codes, and then any that decode those."""
        if not (codes := self._codes(part, present)):
            return {"weight": self.as_stored(part.name + part.suffix, present)}
        role, module = codes
        tensors = {role: _joined(module, part.suffix, _CODES[role])}
        for role, endings in _COMPANIONS.items():
            for name in (_joined(module, part.suffix, ending) for ending in endings):
                if name in present:
                    tensors.setdefault(role, name)
        return tensors

    def as_stored(self, name: str, present: Container[str]) -> str:
        """Return the name under which a checkpoint with the tensors `present` has this one."""
        stem, _, kind = name.rpartition(".")
        if self.tied_head and stem == self.embedding.name and self.stored_tables(present) == [self.tied_head]:
            name = f"{self.tied_head}.{kind}"
        return self._prefixed(name, present)

    def stored_tables(self, present: Container[str]) -> list[str]:
        """Return those of the embedding's name and the tied head's that the checkpoint has."""
        return [
            stem
            for stem in (self.embedding.name, self.tied_head)
            if self._prefixed(f"{stem}.weight", present) in present
        ]

    def _prefixed(self, name: str, present: Container[str]) -> str:
        short = name.removeprefix(self.optional_prefix)
        spellings = short, self.wrapped_prefix + short, self.outer_prefix + name
        return next((each for each in spellings if each in present), name)

    def _codes(self, part: Stored, present: Container[str]) -> tuple[str, str] | None:
        """Return the role of the part's main tensor, and the name that the checkpoint has for its module."""
        for role, ending in _CODES.items():
            if (name := self.as_stored(_joined(part.name, part.suffix, ending), present)) in present:
                return role, name.removesuffix(_joined("", part.suffix, ending))
        return None

    def _of(self, part: Stored, present: Container[str]) -> Iterator[str]:
        yield from self.stored(part, present).values()
        if part.bias:
            yield self.as_stored(part.name + part.bias_suffix, present)


def _joined(module: str, suffix: str, ending: str) -> str:
    return module + ending if ending.startswith(".") else module + suffix + ending
