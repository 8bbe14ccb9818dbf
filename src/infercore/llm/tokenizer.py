"""`--tokenizer` and `--chat-template`. Only the head handles text, so no stage hears of them."""

import os
from pathlib import Path

from infercore.contract import ConfigError, ModelInfo, Tokenizer
from infercore.llm.options import Options
from infercore.models import Checkpoint
from infercore.models.hub import tokenizer_folder
from infercore.models.vocabulary import read_template, read_tokenizer
from infercore.tokenization import bytewise


def chosen_tokenizer(model: Checkpoint | ModelInfo, file: Path | None, options: Options) -> Tokenizer | None:
    """Return None where the model's own stands as it is. One that is a `file` has only what lies beside it."""
    if (options.tokenizer, options.chat_template, file) == (None, None, None):
        return None
    if isinstance(model, ModelInfo) and file is None:
        raise ConfigError("This model is built into its engine, with its tokenizer and its chat template.")
    template = None if options.chat_template is None else read_template(Path(os.path.expanduser(options.chat_template)))
    embeddings = (model.spec if isinstance(model, Checkpoint) else model).vocab_size
    named = None if options.tokenizer is None else os.fspath(options.tokenizer)
    if named is not None and named.partition(":")[0] == bytewise.NAME:
        return bytewise.ByteTokenizer(named, embeddings, template)
    own_folder, end_ids = (
        (model.folder, model.end_ids)
        if isinstance(model, Checkpoint)
        else (Path(file or "").parent, model.eos_token_ids)
    )
    return read_tokenizer(own_folder if named is None else tokenizer_folder(named), end_ids, embeddings, template)
