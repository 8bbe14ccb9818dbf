"""Models that `torch.onnx` exports, against their torch originals."""

import re
import warnings

import pytest
import torch
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

from infercore import LLM, ConfigError, EngineError, ModelError, SamplingParams
from tests.support.processes import error_of, infercore
from tests.support.reference import assert_matches, assert_scores_match, greedy

pytestmark = pytest.mark.slow

GPT2 = "distilbert/distilgpt2"
PARAMS = SamplingParams(max_tokens=12, temperature=0, logprobs=0, prompt_logprobs=0, ignore_eos=True)


class Small(nn.Module):
    """One layer of attention over bytes."""

    def __init__(self, last_only=False):
        super().__init__()
        torch.manual_seed(0)
        self.tokens, self.positions = nn.Embedding(260, 32), nn.Embedding(512, 32)
        self.qkv, self.head, self.last_only = nn.Linear(32, 96), nn.Linear(32, 260), last_only

    def forward(self, ids):
        positions = torch.arange(ids.shape[1])
        x = self.tokens(ids) + self.positions(positions)
        queries, keys, values = self.qkv(x).chunk(3, -1)
        scores = (queries @ keys.transpose(1, 2)).masked_fill(positions > positions[:, None], -1e9)
        logits = self.head(x + scores.softmax(-1) @ values) * 4
        return logits[:, -1] if self.last_only else logits


class Cached(nn.Module):
    """A model of `transformers`, with its cache as flat inputs and outputs."""

    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, input_ids, attention_mask, position_ids, *past):
        cache = DynamicCache()
        for layer in range(len(past) // 2):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        allowed = (torch.arange(attention_mask.shape[1]) <= position_ids[..., None]) & attention_mask[:, None].bool()
        mask = torch.where(allowed, 0.0, -1e9)[:, None]
        logits = self.network(input_ids, attention_mask=mask, position_ids=position_ids, past_key_values=cache).logits
        return logits, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))


def export(module, inputs, path, axes):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that tracing is deprecated, and fixes Python's values
        names = {"input_names": list(inputs), "output_names": ["logits", *(name for name in axes if "present" in name)]}
        torch.onnx.export(module.eval(), tuple(inputs.values()), path, **names, dynamic_axes=axes, dynamo=False)
    return path


def export_small(folder, name="input_ids", length=None, dtype=torch.int64, **options):
    inputs = {name: torch.zeros(1, length or 5, dtype=dtype)}
    return export(Small(**options), inputs, folder / "small model.onnx", {} if length else {name: {1: "length"}})


def continued(prompt, count):
    """The greedy tokens of the torch original, and their log-probabilities."""
    text, scores, network = list(prompt), [], Small()
    with torch.inference_mode():
        for _ in range(count):
            best = network(torch.tensor([text]))[0, -1].log_softmax(-1)[:258].max(0)
            text.append(int(best.indices))
            scores.append(float(best.values))
    return tuple(text[len(prompt) :]), scores, None


@pytest.mark.parametrize(
    "form", [{}, {"name": "tokens", "dtype": torch.int32}, {"length": 64}, {"last_only": True}], ids=str
)
def test_a_plain_export_matches_its_original(tmp_path, form):
    params = SamplingParams(max_tokens=12, logprobs=0, ignore_eos=True)
    with LLM(export_small(tmp_path, **form), tokenizer="bytes") as llm:
        for text, result in zip(["héllo", "a"], llm.generate(["héllo", "a"], params), strict=True):
            assert_matches(result, continued(text.encode(), 12))
        if "last_only" in form:
            with pytest.raises(EngineError, match="cannot score a prompt"):
                llm.generate("hello", PARAMS)


def test_run_chats_in_chatml_and_ends_with_the_speed(tmp_path):
    path, described = export_small(tmp_path), "bytes:offset=2,im_start=0,im_end=1"
    done = infercore("run", "hi", "--model", path, "--tokenizer", described, "--max-tokens", 9, "--ignore-eos")
    prompt = [0, *(byte + 2 for byte in b"user\nhi"), 1, 12, 0, *(byte + 2 for byte in b"assistant\n")]
    with LLM(path, tokenizer=described) as llm:
        result = llm.chat([{"role": "user", "content": "hi"}], SamplingParams(max_tokens=9, ignore_eos=True))
    assert (list(result.prompt_tokens), result.tokens) == (prompt, continued(prompt, 9)[0])
    assert done.stdout.strip() == result.text.strip()
    assert re.match(r"9 tokens at [\d.]+ tokens/s", done.stderr.splitlines()[-1])


def test_a_cached_export_of_distilgpt2_matches_its_original(tmp_path):
    network = AutoModelForCausalLM.from_pretrained(GPT2, dtype=torch.float32, attn_implementation="eager")
    past = [f"past_key_values.{layer}.{kind}" for layer in range(6) for kind in ("key", "value")]
    inputs = {
        "input_ids": torch.ones(1, 3).long(),
        "attention_mask": torch.ones(1, 5).long(),
        "position_ids": torch.arange(2, 5)[None],
    }
    axes = {name: {0: "batch", 1: f"{name}_length"} for name in inputs} | {
        name: {0: "batch", 2: "past"} for name in past
    }
    axes |= {name.replace("past_key_values", "present"): {0: "batch", 2: "total"} for name in past}
    path = export(
        Cached(network), inputs | {name: torch.zeros(1, 12, 2, 64) for name in past}, tmp_path / "gpt2.onnx", axes
    )
    texts = ["Once upon a time", "The lighthouse keeper climbed the stairs. " * 40]
    expected = greedy(GPT2, [AutoTokenizer.from_pretrained(GPT2).encode(text) for text in texts], PARAMS.max_tokens)
    with LLM(path, tokenizer=GPT2, max_context=1024, threads=1) as llm:
        for result, own in zip(llm.generate(texts, PARAMS), expected, strict=True):
            assert_matches(result, own)
            assert_scores_match(result, own)
        (again,) = llm.generate(texts[1], SamplingParams(max_tokens=PARAMS.max_tokens, ignore_eos=True))
    assert (again.tokens, again.usage.cached_tokens > 256) == (expected[1][0], True)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"tokenizer": None}, ModelError, "Give --tokenizer"),
        ({"tokenizer": "bytes:offset=9"}, ConfigError, "ids up to 264. The model has 260"),
        ({"tokenizer": "bytes:start=1"}, ConfigError, "Write the tokenizer like"),
        ({"split": [1]}, ConfigError, "as one stage"),
        ({"engine": "torch"}, ConfigError, "on the onnx engine"),
        ({"quantize": "int8"}, ConfigError, "runs as it was exported"),
    ],
)
def test_what_a_file_cannot_do_is_refused(tmp_path, options, error, message):
    with pytest.raises(error, match=message):
        LLM(export_small(tmp_path), **{"tokenizer": "bytes"} | options)


def test_a_file_that_is_no_causal_model_gives_one_message(tmp_path):
    (damaged := tmp_path / "damaged.onnx").write_bytes(export_small(tmp_path).read_bytes()[:500])
    images = export(nn.Linear(4, 4), {"pixels": torch.zeros(1, 4)}, tmp_path / "images.onnx", {})
    for path, message in (
        (damaged, "cannot open"),
        (images, "takes pixels"),
        (tmp_path / "typo.onnx", "There is no file"),
    ):
        assert message in error_of(infercore("run", "hi", "--model", path, "--tokenizer", "bytes"))
