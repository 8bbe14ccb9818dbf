"""Opens the head node's checkpoint on a node, and fetches the tensors of each shard that the node is given."""

import asyncio
import os
import re
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub

from infercore.cluster.errors import NodeError
from infercore.cluster.weights.mirror import Mirror
from infercore.cluster.weights.origins import HubOrigin, Origin
from infercore.cluster.wire import node_pb2 as pb
from infercore.contract import ModelError, Shard
from infercore.engine import machine
from infercore.engine.sizes import format_size
from infercore.models.checkpoint import tensors_of
from infercore.models.folder import FolderSource
from infercore.models.source import CONFIG, MERGES, TOKENIZER, WEIGHTS
from infercore.models.tensors import read_index, why_absent
from infercore.plugins import Registry

_REVISION = re.compile(r"[0-9a-f]{40}")
_REPOSITORY = re.compile(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)
_MAX_CONFIG_BYTES = 2**20
_TELL_EVERY_S = 2


@dataclass(frozen=True)
class _Copy:
    """A folder that stands for the head node's revision of a checkpoint.

    A mirror's tensor is checked only when it is read, since an engine that has converted weights reads few or none.
    """

    folder: Path
    revision: str
    fingerprint: str
    mirror: Mirror | None

    def fetch(self, name: str) -> Path:
        path = FolderSource(self.folder).fetch(name)
        if self.mirror is not None:
            self.mirror.check(path)
        return path

    def index(self) -> Mapping[str, str] | None:
        return read_index(self.folder)

    def tensor_names(self, name: str) -> list[str]:
        return FolderSource(self.folder).tensor_names(name)


class ShardFetcher:
    """Nothing that the head node sends is taken as a path: the node reads only within its own two caches.

    Attributes:
        model_id: What an engine may safely be told: the Hub's id, or the folder of the node's own copy.
    """

    def __init__(self, label: str, offered: pb.Checkpoint, fingerprint: str, registry: Registry) -> None:
        repository, revision = offered.repository, offered.revision
        if not _REVISION.fullmatch(revision) or (repository and not _REPOSITORY.fullmatch(repository)):
            raise NodeError("The head named the model by something that is not a revision or a Hugging Face id.")
        if len(offered.config) > _MAX_CONFIG_BYTES:
            raise NodeError(f"The model's {CONFIG} is larger than the limit of {format_size(_MAX_CONFIG_BYTES)}.")
        self._offered = offered
        self._mirror = None
        if (folder := _whole_in_hub_cache(offered)) is None:
            self._mirror = Mirror(machine.cache_dir(), label, revision, offered.config)
            folder = self._mirror.folder
        self.checkpoint = registry.checkpoint(_Copy(folder, revision, fingerprint, self._mirror))
        self.model_id = repository if repository and not os.path.exists(repository) else str(folder)
        self._opened: tuple[Origin, Mapping[str, str]] | None = None
        self._turn = asyncio.Lock()

    async def fetch(self, shard: Shard, head: Origin, tell: Callable[[str], None], *, verify: bool = False) -> bool:
        """Return whether any tensor was missing, or with `verify`, damaged."""
        if (mirror := self._mirror) is None:
            return False
        offered, told = self._offered, -float(_TELL_EVERY_S)

        def progress(done: int, total: int) -> None:
            nonlocal told
            if done == total or time.monotonic() - told >= _TELL_EVERY_S:
                told = time.monotonic()
                layers = f"layers {shard.start_layer} to {shard.end_layer}"
                amount = f"{format_size(done)} of {format_size(total)}, {100 * done // max(total, 1)}%"
                tell(f"fetching {layers} from {origin.name}: {amount}")

        async with self._turn:
            if self._opened is None:
                origin = HubOrigin(offered.repository, offered.revision, head) if offered.repository else head
                self._opened = origin, await mirror.open(offered.small_files, head, origin)
            origin, files = self._opened
            tensors = tensors_of(self.checkpoint, shard, files)
            if absent := [tensor for tensor in tensors if tensor not in files]:
                problem = f"The weights have no tensor {absent[0]}, which {CONFIG} implies."
                raise ModelError(f"{problem} {why_absent(absent[0], files)}".strip())
            return await mirror.fetch({tensor: files[tensor] for tensor in tensors}, origin, progress, verify=verify)


def _whole_in_hub_cache(offered: pb.Checkpoint) -> Path | None:
    """A copy that the user already has is used where it lies."""
    if not offered.repository:
        return None
    config = huggingface_hub.try_to_load_from_cache(offered.repository, CONFIG, revision=offered.revision)
    if not isinstance(config, str):
        return None
    index = read_index(folder := Path(config).parent)
    needed = {TOKENIZER, MERGES} & set(offered.small_files) | set(index.values() if index else [WEIGHTS])
    return folder if all((folder / name).is_file() for name in needed) else None
