"""What a model is and what a loaded engine can do, as far as the runtime needs to know."""

from dataclasses import dataclass

from infercore.contract.cache import CacheLayout

PLAIN_CHAT_TEMPLATE = "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}assistant:"


@dataclass(frozen=True, kw_only=True)
class ModelInfo:
    """A model that has no checkpoint, as its plugin describes it.

    Attributes:
        has_logits: False if the last shard returns something that only its own `sample` understands.
        chat_template: Jinja source, as in a `tokenizer_config.json`.
        max_group_size: How many members can share each of its layers.
    """

    n_layers: int
    context_length: int
    vocab_size: int
    eos_token_ids: frozenset[int] = frozenset()
    has_logits: bool = True
    chat_template: str = PLAIN_CHAT_TEMPLATE
    max_group_size: int = 1


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """The defaults describe an engine that has only the four required methods.

    Attributes:
        kv_tokens: How many positions the cache holds over all sequences. None is no limit.
        max_sequences: How many sequences the cache holds. None is no limit.
        prefill_chunk: The most prompt tokens that one step should carry.
        fork: Whether a batch may carry forks.
        rewind: Whether a row may start below the cached length.
        logits: Whether log-probabilities can be asked for.
        reads_checkpoint: Whether it runs the core's checkpoint, whose tokenizer the runtime may then use.
        device: Where it computes, for display.
        precision: How it holds its weights, for display.
        weight_bytes: How many bytes of weights it reads to decode one token. None is unknown.
        generates: Unless it is None, the engine is the only stage, and `generate` takes the place of `step`. It has
            the options that the engine honours, of temperature, top_k, top_p, min_p, seed, ignore_eos and logprobs.
        draft_cost: The time that each further position adds to a decoding step, which takes 1. None is sent no drafts.
        prompt_cost: The same for a position of a prompt, if that is less, as where positions share experts.
        context_cost: What each position in a decoding row's cache adds to the time of that row, and of each draft.
        draft_rows: The most rows that a step with drafts should have. None is no limit.
        logit_processors: For an engine that samples in another process, the names of those installed there.
        steered_drafts: Whether a row with drafts may have a steered sampler, which `NumpySampler.after` advances.
        cache: What it shares between sequences, and where a sequence can be cut.
        cache_format: Unless it is None, the engine has `export_cache` and `import_cache`. It differs whenever their
            bytes would, for the same weights, layers and `precision`.
        runs_ahead: After a step without drafts, it has already begun the next one, which a step with drafts wastes.
        whole_prompts: Each row must be a whole sequence, as for an encoder. `prefill_chunk` then holds the longest.
    """

    kv_tokens: int | None = None
    max_sequences: int | None = None
    prefill_chunk: int = 256
    fork: bool = False
    rewind: bool = False
    logits: bool = True
    reads_checkpoint: bool = False
    device: str | None = None
    precision: str | None = None
    weight_bytes: int | None = None
    generates: tuple[str, ...] | None = None
    draft_cost: float | None = None
    prompt_cost: float | None = None
    context_cost: float = 0.0
    draft_rows: int | None = None
    logit_processors: tuple[str, ...] | None = None
    steered_drafts: bool = False
    cache: CacheLayout = CacheLayout()  # noqa: RUF009
    cache_format: str | None = None
    runs_ahead: bool = False
    whole_prompts: bool = False


@dataclass(frozen=True, kw_only=True)
class DeviceFigures:
    """Measurements of a device that has memory of its own.

    Attributes:
        copy_bandwidth: The bytes read plus the bytes written in a second of copying within that memory.
        peak_memory: The most bytes that this process held there since the last measurement.
    """

    name: str
    copy_bandwidth: float
    peak_memory: int
