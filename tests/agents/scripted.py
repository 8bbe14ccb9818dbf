"""A plugin whose model follows a script, through a real tokenizer, chat template and scheduler.

The script maps cues to replies, and the cue that comes last in a prompt decides. So an agent's own side requests, such
as for a title or a summary, do not put it out of step.
"""

import json
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from infercore import Capabilities, EngineSpec, TunedEngine, hookimpl

VOCABULARY, END = 128_256, 128_012  # SmolLM3's


class ScriptedEngine(TunedEngine):
    """Its cache is the tokens. It reads `script.json` in its `folder`, and adds each prompt to `prompts.jsonl`."""

    def __init__(self, config):
        super().__init__(config)
        self._folder, self._caches, self._replies = Path(config.options["folder"]), {}, {}
        self._tokenizer = Tokenizer.from_file(str(config.checkpoint.folder / "tokenizer.json"))

    def prepare(self, shard):
        return Capabilities(prefill_chunk=2048, fork=True, rewind=True)

    def forward(self, batch, wanted):
        logits = []
        for row, span in batch.spans():
            cache = self._caches.setdefault(row.sequence_id, [])
            cache[row.start :] = batch.tokens[span].tolist()
            if row.sampler is not None:
                length = row.sampler.settings.prompt_length
                if len(cache) == length:
                    self._replies[row.sequence_id] = self._reply_to(cache)
                reply = self._replies[row.sequence_id]
                logits.append(np.full(VOCABULARY, -100, np.float32))
                logits[-1][reply[min(len(cache) - length, len(reply) - 1)]] = 0
        return np.array(logits, np.float32).reshape(-1, VOCABULARY)

    def copy_cache(self, source, target, length):
        self._caches[target] = self._caches[source][:length]

    def move_cache(self, source, target, length):
        self._caches[target] = self._caches.pop(source)[:length]

    def drop_cache(self, sequence_id):
        self._caches.pop(sequence_id, None)

    def _reply_to(self, tokens):
        prompt = self._tokenizer.decode(tokens, skip_special_tokens=False)
        with (self._folder / "prompts.jsonl").open("a") as log:
            print(json.dumps(prompt), file=log)
        script = json.loads((self._folder / "script.json").read_text())
        cue = max(script, key=prompt.rfind)
        return [*self._tokenizer.encode(script[cue] if cue in prompt else "OK.", add_special_tokens=False).ids, END]


@hookimpl
def infercore_engines():
    return [EngineSpec("scripted", ScriptedEngine, summary="follows a script", priority=None, options=("folder",))]
