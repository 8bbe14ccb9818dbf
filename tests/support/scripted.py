"""A tiny real checkpoint that says what a test tells it to, special tokens and all."""

from types import SimpleNamespace

from infercore import LLM, LogitProcessor, SamplingParams, hookimpl
from infercore.plugins import Registry


def _follow(logits, history, prompt_length, script):
    logits[script[min(len(history) - prompt_length, len(script) - 1)]] += 1000
    return logits


class ScriptedLLM(LLM):
    def __init__(self, folder):
        registry, processor = Registry.installed(), LogitProcessor("script", _follow)
        registry.register(SimpleNamespace(infercore_logit_processors=hookimpl(lambda: [processor])))
        super().__init__(folder, engine="onnx", dtype="float32", threads=1, registry=registry)

    def say(self, reply, messages, **controls):
        """Return the result of answering with `reply`, as far as the controls allow. It ends with an end token."""
        script = self.tokenize(reply, SamplingParams(add_bos=False))
        params = SamplingParams(max_tokens=len(script) + 5, logit_processors={"script": script}, **controls)
        return self.chat(messages, params)
