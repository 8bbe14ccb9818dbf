"""The head node's checkpoint, as nodes may see it."""

import hashlib
import json
from collections.abc import Mapping

from infercore.cluster.weights.origins import PIECE_BYTES
from infercore.cluster.wire import node_pb2 as pb
from infercore.contract import ModelError, Shard
from infercore.models import Checkpoint
from infercore.models.checkpoint import amended_config, source_of, tensors_of
from infercore.models.format_source import FormatSource
from infercore.models.hub import HubSource
from infercore.models.source import CONFIG, SMALL_FILES, WEIGHTS, WEIGHTS_INDEX, small_files
from infercore.models.tensors import read_index


class WeightServer:
    """Its methods block. A node can ask only for the checkpoint's own files, whatever else is in the folder."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint, self._source = checkpoint, source_of(checkpoint)
        folder = self._source.folder
        self._index = self._source.index()
        self._weights = sorted(set(self._index.values())) if self._index else [WEIGHTS]
        # A node knows only the usual layout, so it is told of any other in that one. These go before any real bytes.
        if isinstance(self._source, FormatSource):
            self._restated, self._small = self._source.restated(), {}
        else:
            self._restated = _restated(checkpoint, self._index)
            used = small_files([name for name in SMALL_FILES if (folder / name).is_file()])
            self._small = {
                name: (folder / name).stat().st_size for name in used if name != WEIGHTS_INDEX or self._index
            }
        self._small |= {name: len(content) for name, content in self._restated.items() if name in SMALL_FILES}

    @property
    def fingerprint(self) -> str:
        return self._checkpoint.fingerprint

    def describe(self) -> pb.Checkpoint:
        source, config = self._source, self._restated.get(CONFIG)
        return pb.Checkpoint(
            revision=self._checkpoint.revision if config else source.revision,
            repository=source.repository if isinstance(source, HubSource) and not config else None,
            config=config or (source.folder / CONFIG).read_bytes(),
            small_files=self._small,
        )

    def fetch(self, shard: Shard) -> None:
        """Download the files of a shard that the head node itself may have to run."""
        index = self._index or {}
        for file in {index.get(name, WEIGHTS) for name in tensors_of(self._checkpoint, shard, index)}:
            self._source.fetch(file)

    def piece(self, wanted: pb.Range) -> pb.Piece:
        if wanted.length > PIECE_BYTES or not (wanted.file in self._small or wanted.file in self._weights):
            return pb.Piece(error="That is not a piece of the model.")
        try:
            data = self._read(wanted.file, wanted.start, wanted.length)
        except (ModelError, OSError, OverflowError, ValueError) as error:
            return pb.Piece(error=str(error))
        if len(data) != wanted.length:
            return pb.Piece(error="The file is truncated. Delete it on the head, and fetch it again.")
        return pb.Piece(data=data, sha256=hashlib.sha256(data).digest())

    def _read(self, name: str, start: int, length: int) -> bytes:
        if start < len(front := self._restated.get(name, b"")) or (front and name in self._small):
            return front[start : start + length]
        with (self._source.folder / name if name in self._small else self._source.fetch(name)).open("rb") as file:
            file.seek(start - len(front))
            return file.read(length)


def _restated(checkpoint: Checkpoint, index: Mapping[str, str] | None) -> dict[str, bytes]:
    """Return the config and the index by which a node reads the same safetensors, where those are not their own."""
    restated = {CONFIG: config} if (config := amended_config(checkpoint)) else {}
    if index and (config or index != read_index(checkpoint.folder)):
        restated[WEIGHTS_INDEX] = json.dumps({"weight_map": index}).encode()
    return restated
