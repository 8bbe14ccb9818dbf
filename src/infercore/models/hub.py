"""Checkpoints from the Hugging Face Hub, kept in its usual cache."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import huggingface_hub

from infercore.contract import ModelError
from infercore.models.source import CONFIG, SMALL_FILES, WEIGHTS, WEIGHTS_INDEX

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
        if {"tokenizer.json", "tokenizer_config.json"} <= present and present & {WEIGHTS, WEIGHTS_INDEX}:
            return folder
        try:
            return self._download_small_files(revision)
        except Exception:
            if "tokenizer.json" not in present:
                raise
            return folder

    def _locate_config(self, revision: str) -> Path:
        cached = huggingface_hub.try_to_load_from_cache(self.repository, CONFIG, revision=revision)
        if not isinstance(cached, str):
            cached = huggingface_hub.hf_hub_download(self.repository, CONFIG, revision=revision)
        return Path(cached).parent

    def _download_small_files(self, revision: str) -> Path:
        listing = huggingface_hub.model_info(self.repository, revision=revision, timeout=_LISTING_TIMEOUT_S)
        names = {file.rfilename for file in listing.siblings or ()}
        if CONFIG not in names or not names & {WEIGHTS, WEIGHTS_INDEX}:
            raise ModelError(f"{self.repository} is not a checkpoint with a {CONFIG} and safetensors weights.")
        for name in SMALL_FILES:
            if name in names:
                path = huggingface_hub.hf_hub_download(self.repository, name, revision=revision)
        return Path(path).parent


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
