"""Checkpoints from the Hugging Face Hub, kept in its usual cache."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import huggingface_hub

from infercore.contract import ModelError
from infercore.models.source import CONFIG, MERGES, TOKENIZER, WEIGHTS, WEIGHTS_INDEX, other_weights, small_files

logger = logging.getLogger(__name__)

_LISTING_TIMEOUT_S = 20


class HubSource:
    """A cached model is used as it is, without asking the network for a newer one."""

    def __init__(self, model_id: str, *, config_only: bool = False) -> None:
        self.repository, _, revision = model_id.partition("@")
        with _explained(f"{model_id!r} is not a folder, and cannot be fetched from Hugging Face"):
            self.folder = (self._locate_config if config_only else self._locate)(revision or "main")
        self.revision = self.fingerprint = self.folder.name

    def fetch(self, name: str) -> Path:
        if (path := self.folder / name).is_file():
            return path
        logger.info("Downloading %s of %s.", name, self.repository)
        with _explained(f"Cannot download {name} of {self.repository}"):
            return Path(huggingface_hub.hf_hub_download(self.repository, name, revision=self.revision))

    def _locate(self, revision: str) -> Path:
        config = huggingface_hub.try_to_load_from_cache(self.repository, CONFIG, revision=revision)
        if not isinstance(config, str):
            return self._download_small_files(revision)
        folder = Path(config).parent
        # Another program may have cached only the files that it needed.
        present = {path.name for path in folder.iterdir()}
        has_tokenizer = present & {TOKENIZER, MERGES}
        if has_tokenizer and "tokenizer_config.json" in present and present & {WEIGHTS, WEIGHTS_INDEX}:
            return folder
        try:
            return self._download_small_files(revision)
        except ModelError:
            raise
        except Exception:
            if not has_tokenizer:
                raise
            return folder

    def _locate_config(self, revision: str) -> Path:
        cached = huggingface_hub.try_to_load_from_cache(self.repository, CONFIG, revision=revision)
        if not isinstance(cached, str):
            cached = huggingface_hub.hf_hub_download(self.repository, CONFIG, revision=revision)
        return Path(cached).parent

    def _download_small_files(self, revision: str) -> Path:
        names = _listing(self.repository, revision)
        if CONFIG not in names or not names & {WEIGHTS, WEIGHTS_INDEX}:
            advice = other_weights(f"{self.repository}@{revision}".removesuffix("@main"), names)
            raise ModelError(f"{self.repository} is not a checkpoint with a {CONFIG} and safetensors. {advice}")
        return _download(self.repository, revision, small_files(names))


def tokenizer_folder(named: str) -> Path:
    """`named` is a folder, or a Hugging Face id that need have no weights."""
    if os.path.isdir(path := os.path.expanduser(named)):
        return Path(path)
    repository, _, revision = named.partition("@")
    with _explained(f"The tokenizer {named!r} is not 'bytes' or a folder, and cannot be fetched from Hugging Face"):
        cached = [
            huggingface_hub.try_to_load_from_cache(repository, name, revision=revision or "main")
            for name in (TOKENIZER, MERGES, "tokenizer_config.json")
        ]
        if isinstance(cached[2], str) and any(isinstance(each, str) for each in cached[:2]):
            return Path(cached[2]).parent
        # Not the config, whose presence would tell a later start that the whole checkpoint has been seen to.
        names = [
            name
            for name in small_files(_listing(repository, revision or "main"))
            if name not in (CONFIG, WEIGHTS_INDEX)
        ]
        if not names:
            raise ModelError(f"{repository} has no tokenizer.")
        return _download(repository, revision or "main", names)


def _listing(repository: str, revision: str) -> set[str]:
    listing = huggingface_hub.model_info(repository, revision=revision, timeout=_LISTING_TIMEOUT_S)
    return {file.rfilename for file in listing.siblings or ()}


def _download(repository: str, revision: str, names: list[str]) -> Path:
    """Return the folder that they are in."""
    for name in names:
        path = huggingface_hub.hf_hub_download(repository, name, revision=revision)
    return Path(path).parents[name.count("/")]


@contextmanager
def _explained(problem: str) -> Iterator[None]:
    try:
        yield
    except ModelError:
        raise
    except Exception as error:  # the classes depend on which HTTP library this huggingface_hub uses
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status in (401, 403, 404):
            reason = f"the Hub answered {status}. Check the name, and set HF_TOKEN if the model is private or gated"
        else:
            reason = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
        raise ModelError(f"{problem}: {reason}.") from error
