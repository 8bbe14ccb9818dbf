from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Nothing(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Greeting(_message.Message):
    __slots__ = ("protocol", "version", "id", "name", "addresses", "group_port")
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    ADDRESSES_FIELD_NUMBER: _ClassVar[int]
    GROUP_PORT_FIELD_NUMBER: _ClassVar[int]
    protocol: int
    version: str
    id: str
    name: str
    addresses: _containers.RepeatedScalarFieldContainer[str]
    group_port: int
    def __init__(self, protocol: _Optional[int] = ..., version: _Optional[str] = ..., id: _Optional[str] = ..., name: _Optional[str] = ..., addresses: _Optional[_Iterable[str]] = ..., group_port: _Optional[int] = ...) -> None: ...

class Padding(_message.Message):
    __slots__ = ("data",)
    DATA_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    def __init__(self, data: _Optional[bytes] = ...) -> None: ...

class Whereabouts(_message.Message):
    __slots__ = ("id", "addresses", "for_group")
    ID_FIELD_NUMBER: _ClassVar[int]
    ADDRESSES_FIELD_NUMBER: _ClassVar[int]
    FOR_GROUP_FIELD_NUMBER: _ClassVar[int]
    id: str
    addresses: _containers.RepeatedScalarFieldContainer[str]
    for_group: bool
    def __init__(self, id: _Optional[str] = ..., addresses: _Optional[_Iterable[str]] = ..., for_group: _Optional[bool] = ...) -> None: ...

class Path(_message.Message):
    __slots__ = ("address", "latency", "bandwidth")
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    LATENCY_FIELD_NUMBER: _ClassVar[int]
    BANDWIDTH_FIELD_NUMBER: _ClassVar[int]
    address: str
    latency: float
    bandwidth: float
    def __init__(self, address: _Optional[str] = ..., latency: _Optional[float] = ..., bandwidth: _Optional[float] = ...) -> None: ...

class Job(_message.Message):
    __slots__ = ("head", "model", "fingerprint", "checkpoint", "dtype", "quantize", "max_context", "max_sequences", "kv_cache")
    HEAD_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINT_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    QUANTIZE_FIELD_NUMBER: _ClassVar[int]
    MAX_CONTEXT_FIELD_NUMBER: _ClassVar[int]
    MAX_SEQUENCES_FIELD_NUMBER: _ClassVar[int]
    KV_CACHE_FIELD_NUMBER: _ClassVar[int]
    head: Greeting
    model: str
    fingerprint: str
    checkpoint: Checkpoint
    dtype: str
    quantize: str
    max_context: int
    max_sequences: int
    kv_cache: str
    def __init__(self, head: _Optional[_Union[Greeting, _Mapping]] = ..., model: _Optional[str] = ..., fingerprint: _Optional[str] = ..., checkpoint: _Optional[_Union[Checkpoint, _Mapping]] = ..., dtype: _Optional[str] = ..., quantize: _Optional[str] = ..., max_context: _Optional[int] = ..., max_sequences: _Optional[int] = ..., kv_cache: _Optional[str] = ...) -> None: ...

class Checkpoint(_message.Message):
    __slots__ = ("revision", "repository", "config", "small_files")
    class SmallFilesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    REVISION_FIELD_NUMBER: _ClassVar[int]
    REPOSITORY_FIELD_NUMBER: _ClassVar[int]
    CONFIG_FIELD_NUMBER: _ClassVar[int]
    SMALL_FILES_FIELD_NUMBER: _ClassVar[int]
    revision: str
    repository: str
    config: bytes
    small_files: _containers.ScalarMap[str, int]
    def __init__(self, revision: _Optional[str] = ..., repository: _Optional[str] = ..., config: _Optional[bytes] = ..., small_files: _Optional[_Mapping[str, int]] = ...) -> None: ...

class Offer(_message.Message):
    __slots__ = ("engine", "memory", "bandwidth", "costs", "tensor_parallel")
    ENGINE_FIELD_NUMBER: _ClassVar[int]
    MEMORY_FIELD_NUMBER: _ClassVar[int]
    BANDWIDTH_FIELD_NUMBER: _ClassVar[int]
    COSTS_FIELD_NUMBER: _ClassVar[int]
    TENSOR_PARALLEL_FIELD_NUMBER: _ClassVar[int]
    engine: str
    memory: int
    bandwidth: float
    costs: Costs
    tensor_parallel: str
    def __init__(self, engine: _Optional[str] = ..., memory: _Optional[int] = ..., bandwidth: _Optional[float] = ..., costs: _Optional[_Union[Costs, _Mapping]] = ..., tensor_parallel: _Optional[str] = ...) -> None: ...

class LayerCosts(_message.Message):
    __slots__ = ("weight_bytes", "idle_bytes", "reserved_bytes", "token_bytes", "window", "state_bytes")
    WEIGHT_BYTES_FIELD_NUMBER: _ClassVar[int]
    IDLE_BYTES_FIELD_NUMBER: _ClassVar[int]
    RESERVED_BYTES_FIELD_NUMBER: _ClassVar[int]
    TOKEN_BYTES_FIELD_NUMBER: _ClassVar[int]
    WINDOW_FIELD_NUMBER: _ClassVar[int]
    STATE_BYTES_FIELD_NUMBER: _ClassVar[int]
    weight_bytes: int
    idle_bytes: int
    reserved_bytes: int
    token_bytes: int
    window: int
    state_bytes: int
    def __init__(self, weight_bytes: _Optional[int] = ..., idle_bytes: _Optional[int] = ..., reserved_bytes: _Optional[int] = ..., token_bytes: _Optional[int] = ..., window: _Optional[int] = ..., state_bytes: _Optional[int] = ...) -> None: ...

class Costs(_message.Message):
    __slots__ = ("layer_bytes", "head_bytes", "first_bytes", "last_bytes", "tied_bytes", "stage_bytes", "cache_bytes", "device", "device_memory", "bandwidth", "idle_bytes", "layers", "exchange_bytes")
    LAYER_BYTES_FIELD_NUMBER: _ClassVar[int]
    HEAD_BYTES_FIELD_NUMBER: _ClassVar[int]
    FIRST_BYTES_FIELD_NUMBER: _ClassVar[int]
    LAST_BYTES_FIELD_NUMBER: _ClassVar[int]
    TIED_BYTES_FIELD_NUMBER: _ClassVar[int]
    STAGE_BYTES_FIELD_NUMBER: _ClassVar[int]
    CACHE_BYTES_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    DEVICE_MEMORY_FIELD_NUMBER: _ClassVar[int]
    BANDWIDTH_FIELD_NUMBER: _ClassVar[int]
    IDLE_BYTES_FIELD_NUMBER: _ClassVar[int]
    LAYERS_FIELD_NUMBER: _ClassVar[int]
    EXCHANGE_BYTES_FIELD_NUMBER: _ClassVar[int]
    layer_bytes: int
    head_bytes: int
    first_bytes: int
    last_bytes: int
    tied_bytes: int
    stage_bytes: int
    cache_bytes: int
    device: str
    device_memory: int
    bandwidth: float
    idle_bytes: int
    layers: _containers.RepeatedCompositeFieldContainer[LayerCosts]
    exchange_bytes: int
    def __init__(self, layer_bytes: _Optional[int] = ..., head_bytes: _Optional[int] = ..., first_bytes: _Optional[int] = ..., last_bytes: _Optional[int] = ..., tied_bytes: _Optional[int] = ..., stage_bytes: _Optional[int] = ..., cache_bytes: _Optional[int] = ..., device: _Optional[str] = ..., device_memory: _Optional[int] = ..., bandwidth: _Optional[float] = ..., idle_bytes: _Optional[int] = ..., layers: _Optional[_Iterable[_Union[LayerCosts, _Mapping]]] = ..., exchange_bytes: _Optional[int] = ...) -> None: ...

class MemoryPool(_message.Message):
    __slots__ = ("capacity", "token_size", "state_size", "window", "window_token_size")
    CAPACITY_FIELD_NUMBER: _ClassVar[int]
    TOKEN_SIZE_FIELD_NUMBER: _ClassVar[int]
    STATE_SIZE_FIELD_NUMBER: _ClassVar[int]
    WINDOW_FIELD_NUMBER: _ClassVar[int]
    WINDOW_TOKEN_SIZE_FIELD_NUMBER: _ClassVar[int]
    capacity: int
    token_size: int
    state_size: int
    window: int
    window_token_size: int
    def __init__(self, capacity: _Optional[int] = ..., token_size: _Optional[int] = ..., state_size: _Optional[int] = ..., window: _Optional[int] = ..., window_token_size: _Optional[int] = ...) -> None: ...

class CacheLayout(_message.Message):
    __slots__ = ("block_size", "shares_blocks", "spare_sequences", "trimmable_length", "pools")
    BLOCK_SIZE_FIELD_NUMBER: _ClassVar[int]
    SHARES_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    SPARE_SEQUENCES_FIELD_NUMBER: _ClassVar[int]
    TRIMMABLE_LENGTH_FIELD_NUMBER: _ClassVar[int]
    POOLS_FIELD_NUMBER: _ClassVar[int]
    block_size: int
    shares_blocks: bool
    spare_sequences: int
    trimmable_length: int
    pools: _containers.RepeatedCompositeFieldContainer[MemoryPool]
    def __init__(self, block_size: _Optional[int] = ..., shares_blocks: _Optional[bool] = ..., spare_sequences: _Optional[int] = ..., trimmable_length: _Optional[int] = ..., pools: _Optional[_Iterable[_Union[MemoryPool, _Mapping]]] = ...) -> None: ...

class Capabilities(_message.Message):
    __slots__ = ("kv_tokens", "max_sequences", "prefill_chunk", "fork", "rewind", "logits", "reads_checkpoint", "device", "precision", "weight_bytes", "logit_processors", "draft_cost", "draft_rows", "steered_drafts", "cache", "runs_ahead", "prompt_cost", "context_cost")
    KV_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MAX_SEQUENCES_FIELD_NUMBER: _ClassVar[int]
    PREFILL_CHUNK_FIELD_NUMBER: _ClassVar[int]
    FORK_FIELD_NUMBER: _ClassVar[int]
    REWIND_FIELD_NUMBER: _ClassVar[int]
    LOGITS_FIELD_NUMBER: _ClassVar[int]
    READS_CHECKPOINT_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    PRECISION_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_BYTES_FIELD_NUMBER: _ClassVar[int]
    LOGIT_PROCESSORS_FIELD_NUMBER: _ClassVar[int]
    DRAFT_COST_FIELD_NUMBER: _ClassVar[int]
    DRAFT_ROWS_FIELD_NUMBER: _ClassVar[int]
    STEERED_DRAFTS_FIELD_NUMBER: _ClassVar[int]
    CACHE_FIELD_NUMBER: _ClassVar[int]
    RUNS_AHEAD_FIELD_NUMBER: _ClassVar[int]
    PROMPT_COST_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_COST_FIELD_NUMBER: _ClassVar[int]
    kv_tokens: int
    max_sequences: int
    prefill_chunk: int
    fork: bool
    rewind: bool
    logits: bool
    reads_checkpoint: bool
    device: str
    precision: str
    weight_bytes: int
    logit_processors: _containers.RepeatedScalarFieldContainer[str]
    draft_cost: float
    draft_rows: int
    steered_drafts: bool
    cache: CacheLayout
    runs_ahead: bool
    prompt_cost: float
    context_cost: float
    def __init__(self, kv_tokens: _Optional[int] = ..., max_sequences: _Optional[int] = ..., prefill_chunk: _Optional[int] = ..., fork: _Optional[bool] = ..., rewind: _Optional[bool] = ..., logits: _Optional[bool] = ..., reads_checkpoint: _Optional[bool] = ..., device: _Optional[str] = ..., precision: _Optional[str] = ..., weight_bytes: _Optional[int] = ..., logit_processors: _Optional[_Iterable[str]] = ..., draft_cost: _Optional[float] = ..., draft_rows: _Optional[int] = ..., steered_drafts: _Optional[bool] = ..., cache: _Optional[_Union[CacheLayout, _Mapping]] = ..., runs_ahead: _Optional[bool] = ..., prompt_cost: _Optional[float] = ..., context_cost: _Optional[float] = ...) -> None: ...

class ToNode(_message.Message):
    __slots__ = ("job", "step", "disband")
    JOB_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    DISBAND_FIELD_NUMBER: _ClassVar[int]
    job: Job
    step: Step
    disband: int
    def __init__(self, job: _Optional[_Union[Job, _Mapping]] = ..., step: _Optional[_Union[Step, _Mapping]] = ..., disband: _Optional[int] = ...) -> None: ...

class ToHead(_message.Message):
    __slots__ = ("offer", "step", "activity", "link_lost", "leaving", "fault")
    OFFER_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    ACTIVITY_FIELD_NUMBER: _ClassVar[int]
    LINK_LOST_FIELD_NUMBER: _ClassVar[int]
    LEAVING_FIELD_NUMBER: _ClassVar[int]
    FAULT_FIELD_NUMBER: _ClassVar[int]
    offer: Offer
    step: Step
    activity: str
    link_lost: int
    leaving: Nothing
    fault: str
    def __init__(self, offer: _Optional[_Union[Offer, _Mapping]] = ..., step: _Optional[_Union[Step, _Mapping]] = ..., activity: _Optional[str] = ..., link_lost: _Optional[int] = ..., leaving: _Optional[_Union[Nothing, _Mapping]] = ..., fault: _Optional[str] = ...) -> None: ...

class Range(_message.Message):
    __slots__ = ("file", "start", "length")
    FILE_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    LENGTH_FIELD_NUMBER: _ClassVar[int]
    file: str
    start: int
    length: int
    def __init__(self, file: _Optional[str] = ..., start: _Optional[int] = ..., length: _Optional[int] = ...) -> None: ...

class Piece(_message.Message):
    __slots__ = ("data", "sha256", "error")
    DATA_FIELD_NUMBER: _ClassVar[int]
    SHA256_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    sha256: bytes
    error: str
    def __init__(self, data: _Optional[bytes] = ..., sha256: _Optional[bytes] = ..., error: _Optional[str] = ...) -> None: ...

class Layers(_message.Message):
    __slots__ = ("start", "end", "in_group")
    START_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    IN_GROUP_FIELD_NUMBER: _ClassVar[int]
    start: int
    end: int
    in_group: bool
    def __init__(self, start: _Optional[int] = ..., end: _Optional[int] = ..., in_group: _Optional[bool] = ...) -> None: ...

class Wiring(_message.Message):
    __slots__ = ("epoch", "next_id", "next_address", "next_session")
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    NEXT_ID_FIELD_NUMBER: _ClassVar[int]
    NEXT_ADDRESS_FIELD_NUMBER: _ClassVar[int]
    NEXT_SESSION_FIELD_NUMBER: _ClassVar[int]
    epoch: int
    next_id: str
    next_address: str
    next_session: str
    def __init__(self, epoch: _Optional[int] = ..., next_id: _Optional[str] = ..., next_address: _Optional[str] = ..., next_session: _Optional[str] = ...) -> None: ...

class GroupWiring(_message.Message):
    __slots__ = ("epoch", "key", "rank", "members")
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    MEMBERS_FIELD_NUMBER: _ClassVar[int]
    epoch: int
    key: bytes
    rank: int
    members: _containers.RepeatedCompositeFieldContainer[GroupMember]
    def __init__(self, epoch: _Optional[int] = ..., key: _Optional[bytes] = ..., rank: _Optional[int] = ..., members: _Optional[_Iterable[_Union[GroupMember, _Mapping]]] = ...) -> None: ...

class GroupMember(_message.Message):
    __slots__ = ("name", "share", "link", "group_port")
    NAME_FIELD_NUMBER: _ClassVar[int]
    SHARE_FIELD_NUMBER: _ClassVar[int]
    LINK_FIELD_NUMBER: _ClassVar[int]
    GROUP_PORT_FIELD_NUMBER: _ClassVar[int]
    name: str
    share: int
    link: Wiring
    group_port: int
    def __init__(self, name: _Optional[str] = ..., share: _Optional[int] = ..., link: _Optional[_Union[Wiring, _Mapping]] = ..., group_port: _Optional[int] = ...) -> None: ...

class Finished(_message.Message):
    __slots__ = ("step",)
    STEP_FIELD_NUMBER: _ClassVar[int]
    step: int
    def __init__(self, step: _Optional[int] = ...) -> None: ...

class Step(_message.Message):
    __slots__ = ("epoch", "number", "rows", "tokens", "hidden", "forks", "releases", "outputs", "error", "tallies", "failed_at", "is_fatal", "failed_rank")
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    HIDDEN_FIELD_NUMBER: _ClassVar[int]
    FORKS_FIELD_NUMBER: _ClassVar[int]
    RELEASES_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    TALLIES_FIELD_NUMBER: _ClassVar[int]
    FAILED_AT_FIELD_NUMBER: _ClassVar[int]
    IS_FATAL_FIELD_NUMBER: _ClassVar[int]
    FAILED_RANK_FIELD_NUMBER: _ClassVar[int]
    epoch: int
    number: int
    rows: _containers.RepeatedCompositeFieldContainer[Row]
    tokens: _containers.RepeatedScalarFieldContainer[int]
    hidden: Tensor
    forks: _containers.RepeatedCompositeFieldContainer[Fork]
    releases: _containers.RepeatedScalarFieldContainer[str]
    outputs: _containers.RepeatedCompositeFieldContainer[Output]
    error: str
    tallies: _containers.RepeatedCompositeFieldContainer[Tally]
    failed_at: int
    is_fatal: bool
    failed_rank: int
    def __init__(self, epoch: _Optional[int] = ..., number: _Optional[int] = ..., rows: _Optional[_Iterable[_Union[Row, _Mapping]]] = ..., tokens: _Optional[_Iterable[int]] = ..., hidden: _Optional[_Union[Tensor, _Mapping]] = ..., forks: _Optional[_Iterable[_Union[Fork, _Mapping]]] = ..., releases: _Optional[_Iterable[str]] = ..., outputs: _Optional[_Iterable[_Union[Output, _Mapping]]] = ..., error: _Optional[str] = ..., tallies: _Optional[_Iterable[_Union[Tally, _Mapping]]] = ..., failed_at: _Optional[int] = ..., is_fatal: _Optional[bool] = ..., failed_rank: _Optional[int] = ...) -> None: ...

class Row(_message.Message):
    __slots__ = ("sequence_id", "start", "length", "sampler", "targets", "logprobs", "target_logprobs", "drafts", "restore", "save")
    SEQUENCE_ID_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    LENGTH_FIELD_NUMBER: _ClassVar[int]
    SAMPLER_FIELD_NUMBER: _ClassVar[int]
    TARGETS_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    TARGET_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    DRAFTS_FIELD_NUMBER: _ClassVar[int]
    RESTORE_FIELD_NUMBER: _ClassVar[int]
    SAVE_FIELD_NUMBER: _ClassVar[int]
    sequence_id: str
    start: int
    length: int
    sampler: Sampler
    targets: _containers.RepeatedScalarFieldContainer[int]
    logprobs: int
    target_logprobs: int
    drafts: int
    restore: str
    save: str
    def __init__(self, sequence_id: _Optional[str] = ..., start: _Optional[int] = ..., length: _Optional[int] = ..., sampler: _Optional[_Union[Sampler, _Mapping]] = ..., targets: _Optional[_Iterable[int]] = ..., logprobs: _Optional[int] = ..., target_logprobs: _Optional[int] = ..., drafts: _Optional[int] = ..., restore: _Optional[str] = ..., save: _Optional[str] = ...) -> None: ...

class Sampler(_message.Message):
    __slots__ = ("position", "temperature", "top_k", "top_p", "min_p", "seed", "choice", "prompt_length", "vocab_size", "steering")
    POSITION_FIELD_NUMBER: _ClassVar[int]
    TEMPERATURE_FIELD_NUMBER: _ClassVar[int]
    TOP_K_FIELD_NUMBER: _ClassVar[int]
    TOP_P_FIELD_NUMBER: _ClassVar[int]
    MIN_P_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    CHOICE_FIELD_NUMBER: _ClassVar[int]
    PROMPT_LENGTH_FIELD_NUMBER: _ClassVar[int]
    VOCAB_SIZE_FIELD_NUMBER: _ClassVar[int]
    STEERING_FIELD_NUMBER: _ClassVar[int]
    position: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    seed: int
    choice: int
    prompt_length: int
    vocab_size: int
    steering: bytes
    def __init__(self, position: _Optional[int] = ..., temperature: _Optional[float] = ..., top_k: _Optional[int] = ..., top_p: _Optional[float] = ..., min_p: _Optional[float] = ..., seed: _Optional[int] = ..., choice: _Optional[int] = ..., prompt_length: _Optional[int] = ..., vocab_size: _Optional[int] = ..., steering: _Optional[bytes] = ...) -> None: ...

class Tensor(_message.Message):
    __slots__ = ("dtype", "shape", "data")
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    dtype: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    data: bytes
    def __init__(self, dtype: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ..., data: _Optional[bytes] = ...) -> None: ...

class Fork(_message.Message):
    __slots__ = ("source", "target", "length")
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    TARGET_FIELD_NUMBER: _ClassVar[int]
    LENGTH_FIELD_NUMBER: _ClassVar[int]
    source: str
    target: str
    length: int
    def __init__(self, source: _Optional[str] = ..., target: _Optional[str] = ..., length: _Optional[int] = ...) -> None: ...

class Output(_message.Message):
    __slots__ = ("tokens", "logprobs", "scores", "error")
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    SCORES_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    tokens: _containers.RepeatedScalarFieldContainer[int]
    logprobs: _containers.RepeatedCompositeFieldContainer[Logprob]
    scores: _containers.RepeatedCompositeFieldContainer[Logprob]
    error: str
    def __init__(self, tokens: _Optional[_Iterable[int]] = ..., logprobs: _Optional[_Iterable[_Union[Logprob, _Mapping]]] = ..., scores: _Optional[_Iterable[_Union[Logprob, _Mapping]]] = ..., error: _Optional[str] = ...) -> None: ...

class Logprob(_message.Message):
    __slots__ = ("token", "logprob", "top_tokens", "top_logprobs")
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    LOGPROB_FIELD_NUMBER: _ClassVar[int]
    TOP_TOKENS_FIELD_NUMBER: _ClassVar[int]
    TOP_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    token: int
    logprob: float
    top_tokens: _containers.RepeatedScalarFieldContainer[int]
    top_logprobs: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, token: _Optional[int] = ..., logprob: _Optional[float] = ..., top_tokens: _Optional[_Iterable[int]] = ..., top_logprobs: _Optional[_Iterable[float]] = ...) -> None: ...

class Tally(_message.Message):
    __slots__ = ("busy_seconds", "sequences")
    BUSY_SECONDS_FIELD_NUMBER: _ClassVar[int]
    SEQUENCES_FIELD_NUMBER: _ClassVar[int]
    busy_seconds: float
    sequences: int
    def __init__(self, busy_seconds: _Optional[float] = ..., sequences: _Optional[int] = ...) -> None: ...
