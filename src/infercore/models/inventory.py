"""The models that are on this machine, in Hugging Face's cache or wherever a checkpoint format keeps them."""

from collections.abc import Iterable
from pathlib import Path

import huggingface_hub
from huggingface_hub import CachedRepoInfo, constants

from infercore.models.formats import CheckpointFormat
from infercore.models.source import CONFIG


def cached_repositories() -> dict[str, CachedRepoInfo]:
    """By their ids. Datasets and damaged folders are left out."""
    if not Path(constants.HF_HUB_CACHE).is_dir():
        return {}
    found = huggingface_hub.scan_cache_dir(constants.HF_HUB_CACHE).repos
    return {each.repo_id: each for each in found if each.repo_type == "model"}


def local_names(formats: Iterable[CheckpointFormat]) -> list[str]:
    """Nothing is opened, so some may turn out to be incomplete, or of a family that infercore lacks."""
    files = {
        name: {file.file_path.relative_to(main.snapshot_path).as_posix() for file in main.files}
        for name, repository in cached_repositories().items()
        if (main := repository.refs.get("main"))
    }
    names = [name for name, own in files.items() if CONFIG in own and any(f.endswith(".safetensors") for f in own)]
    return sorted({*names, *(name for each in formats for name in each.present(files))}, key=str.lower)
