"""Which file holds each tensor. The order is that of `transformers`, and then mlx-lm's rule, which needs no index."""

from collections.abc import Iterable, Mapping
from typing import Protocol

from infercore.contract import ModelError
from infercore.models.source import CONFIG, NAMED_WEIGHTS, WEIGHTS, Source, is_inside, read_json
from infercore.models.tensors import read_index, read_weight_map

PATTERN = "model*.safetensors"


class ListedSource(Source, Protocol):
    def lacks(self, name: str) -> bool:
        """Whether the checkpoint is known to have no such file. One that is yet to be downloaded is not lacking."""

    def shards(self) -> list[str]:
        """Return its files that match `PATTERN`."""


def find_index(source: ListedSource, *, verify: bool) -> Mapping[str, str] | None:
    """Return each tensor's file, or None if all are in `WEIGHTS`. With `verify`, the files overrule their index."""
    named = read_json(source.folder / CONFIG).get(NAMED_WEIGHTS)
    if named is None:
        index = read_index(source.folder)
    elif is_inside(named, ".safetensors.index.json"):
        index = read_weight_map(source.fetch(named))
    elif is_inside(named, ".safetensors"):
        return _from_headers(source, [named], {})
    else:
        raise ModelError(f"{NAMED_WEIGHTS} in {CONFIG} must name safetensors in the model's own folder, not {named!r}.")
    if index is None:
        return (_from_headers(source, source.shards(), {}) or None) if source.lacks(WEIGHTS) else None
    listed = set(index.values())
    absent = set(filter(source.lacks, listed))
    # A converter may copy the original's index beside shards of its own.
    if absent and (unlisted := set(source.shards()) - listed):
        return _from_headers(source, listed - absent | unlisted, index)
    if not verify:
        return index
    unread = {tensor: file for tensor, file in index.items() if file in absent}
    return _from_headers(source, listed - absent, index) | unread


def _from_headers(source: Source, files: Iterable[str], index: Mapping[str, str]) -> dict[str, str]:
    """A tensor that is in several files is taken from the one that `index` names, or else from the first."""
    found: dict[str, str] = {}
    for file in sorted(files):
        found |= {name: file for name in source.tensor_names(file) if name not in found or index.get(name) == file}
    return found
