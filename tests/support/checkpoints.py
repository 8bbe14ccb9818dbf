"""Tiny random checkpoints, and changes to them."""

import json

from infercore.testing.checkpoint import BOS, EOS, LLAMA, TEMPLATE, VOCABULARY, write_checkpoint, write_tokenizer

__all__ = ["BOS", "EOS", "LLAMA", "TEMPLATE", "VOCABULARY", "edit_json", "write_checkpoint", "write_tokenizer"]


def edit_json(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))
