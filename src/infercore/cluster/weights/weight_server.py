"""The head node's checkpoint, as nodes may see it."""

import hashlib

from infercore.cluster.weights.origins import PIECE_BYTES
from infercore.cluster.wire import node_pb2 as pb
from infercore.contract import ModelError, Shard
from infercore.models import Checkpoint
from infercore.models.checkpoint import source_of
from infercore.models.hub import HubSource
from infercore.models.source import CONFIG, SMALL_FILES, WEIGHTS, WEIGHTS_INDEX, small_files
from infercore.models.tensors import read_index


class WeightServer:
    """Its methods block. A node can ask only for the checkpoint's own files, whatever else is in the folder."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._spec, self._source = checkpoint.spec, source_of(checkpoint)
        folder = self._source.folder
        self._index = read_index(folder)
        self._weights = sorted(set(self._index.values())) if self._index else [WEIGHTS]
        used = small_files([name for name in SMALL_FILES if (folder / name).is_file()])
        self._small = {name: (folder / name).stat().st_size for name in used if name != WEIGHTS_INDEX or self._index}

    @property
    def fingerprint(self) -> str:
        return self._source.fingerprint

    def describe(self) -> pb.Checkpoint:
        return pb.Checkpoint(
            revision=self._source.revision,
            repository=self._source.repository if isinstance(self._source, HubSource) else None,
            config=(self._source.folder / CONFIG).read_bytes(),
            small_files=self._small,
        )

    def fetch(self, shard: Shard) -> None:
        """Download the files of a shard that the head node itself may have to run."""
        index = self._index or {}
        for file in {index.get(name, WEIGHTS) for name in self._spec.tensors(shard, index)}:
            self._source.fetch(file)

    def piece(self, wanted: pb.Range) -> pb.Piece:
        if wanted.length > PIECE_BYTES or not (wanted.file in self._small or wanted.file in self._weights):
            return pb.Piece(error="That is not a piece of the model.")
        try:
            path = self._source.folder / wanted.file if wanted.file in self._small else self._source.fetch(wanted.file)
            with path.open("rb") as file:
                file.seek(wanted.start)
                data = file.read(wanted.length)
        except (ModelError, OSError, ValueError) as error:
            return pb.Piece(error=str(error))
        if len(data) != wanted.length:
            return pb.Piece(error="The file is truncated. Delete it on the head, and fetch it again.")
        return pb.Piece(data=data, sha256=hashlib.sha256(data).digest())
