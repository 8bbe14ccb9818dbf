"""A merged adapter, beside `peft` running it unmerged."""

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModel, AutoModelForCausalLM

from infercore import LLM, ConfigError, ModelError, SamplingParams
from tests.support.checkpoints import edit_json, write_checkpoint
from tests.support.cluster import Cluster
from tests.support.encoders import write_encoder
from tests.support.families import CASES, save_random
from tests.support.reference import TOLERANCE

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::UserWarning:peft"),  # its advice on tied and transposed weights
]

PROMPT = [256, *range(40, 100, 3)]
SCORES = SamplingParams(max_tokens=0, prompt_logprobs=20)
EXACT = {"dtype": "float32", "threads": 1, "device": "cpu"}
EVERYWHERE = {"target_modules": "all-linear"}
ADAPTERS = {
    "the usual two": ("llama tied", {}),
    "rsLoRA with patterns": (
        "qwen3 plain",
        EVERYWHERE | {"use_rslora": True, "rank_pattern": {"k_proj": 2}, "alpha_pattern": {"1.mlp.up_proj": 3}},
    ),
    "DoRA": ("llama untied with biases", EVERYWHERE | {"use_dora": True, "bias": "all"}),
    "a tied embedding": ("llama tied", {"target_modules": ["embed_tokens", "q_proj"]}),
    "a tied head": ("llama tied", {"target_modules": ["lm_head"]}),
    "whole modules": ("qwen3 plain", {"modules_to_save": ["lm_head", "input_layernorm"]}),
    "fused": ("phi3 window", EVERYWHERE),
    "transposed": ("gpt2 plain", EVERYWHERE | {"fan_in_fan_out": True, "use_dora": True}),
    "inside a wrapper": ("gemma3 text", {"target_modules": r".*language_model.*(q|down)_proj|lm_head"}),
    "inside an untied wrapper": ("mistral3 mistral", {"target_modules": r".*language_model.*v_proj|lm_head"}),
}


def adapt(network, folder, deviation=0.1, **settings):
    """Save an adapter that is as if trained, and return the model that runs it."""
    torch.manual_seed(1)
    adapted = get_peft_model(network, LoraConfig(r=4, lora_alpha=6, **settings)).eval()
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data += deviation * torch.randn_like(parameter)
    adapted.save_pretrained(folder, save_embedding_layers=False)
    return adapted


def logprobs_of(network):
    with torch.inference_mode():
        return network(torch.tensor([PROMPT])).logits[0, :-1].log_softmax(-1).numpy()


def worst_error(llm, expected):
    (result,) = llm.generate(PROMPT, SCORES)
    rows = zip(result.prompt_logprobs, expected, strict=True)
    return max(abs(row[token] - logprob) for each, row in rows for token, logprob in each.top)


@pytest.mark.parametrize(("case", "settings"), ADAPTERS.values(), ids=ADAPTERS)
def test_each_kind_of_adapter_gives_pefts_logits_and_leaves_the_base_as_it_was(tmp_path, case, settings):
    base = logprobs_of(network := save_random(tmp_path / "base", CASES[case]))
    expected = logprobs_of(adapt(network, tmp_path / "adapter", **settings))
    assert np.abs(expected - base).max() > 100 * TOLERANCE
    for engine in ("native", "onnx", "torch"):
        with LLM(tmp_path / "base", lora=tmp_path / "adapter", engine=engine, **EXACT) as llm:
            assert worst_error(llm, expected) < TOLERANCE
    with LLM(tmp_path / "base", engine="native", **EXACT) as llm:
        assert worst_error(llm, base) < TOLERANCE


def test_a_real_model_gives_pefts_logits(tmp_path):
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    base = logprobs_of(network := AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32))
    expected = logprobs_of(adapt(network, tmp_path, 0.02, **EVERYWHERE))
    assert np.abs(expected - base).max() > 100 * TOLERANCE
    with LLM(model, lora=tmp_path, **EXACT) as llm:
        assert worst_error(llm, expected) < TOLERANCE


def test_an_adapter_that_is_trained_further_is_merged_anew(tmp_path):
    for deviation in (0.1, 0.2):
        network = AutoModelForCausalLM.from_pretrained(write_checkpoint(tmp_path / "base"))
        expected = logprobs_of(adapt(network, tmp_path / "adapter", deviation))
        with LLM(tmp_path / "base", lora=tmp_path / "adapter", **EXACT) as llm:
            assert worst_error(llm, expected) < TOLERANCE


def test_nodes_get_the_adapter_from_the_head(tmp_path):
    network = save_random(tmp_path / "base", CASES["llama tied"])
    expected = logprobs_of(adapt(network, tmp_path / "adapter", target_modules=["embed_tokens", "q_proj", "up_proj"]))
    with Cluster() as cluster:
        nodes = [cluster.node(engine, "--engine", engine, "--threads", 1) for engine in ("native", "onnx")]
        placed = {"peers": [node.address for node in nodes], "split": [0, 2, 2]}
        with LLM(tmp_path / "base", lora=tmp_path / "adapter", **placed, **EXACT) as llm:
            assert worst_error(llm, expected) < TOLERANCE


def test_an_engine_whose_weights_are_elsewhere_refuses_an_adapter(tmp_path):
    adapt(AutoModelForCausalLM.from_pretrained(write_checkpoint(tmp_path / "base")), tmp_path / "adapter")
    with pytest.raises(ConfigError, match="reads no weights"):
        LLM(tmp_path / "base", lora=tmp_path / "adapter", engine="triton")


def test_an_encoder_takes_an_adapter_too(tmp_path):
    network = AutoModel.from_pretrained(write_encoder(tmp_path / "base", normalizes=False), add_pooling_layer=False)
    with torch.no_grad():
        expected = adapt(network, tmp_path / "adapter")(torch.tensor([PROMPT])).last_hidden_state[0].mean(0)
    with LLM(tmp_path / "base", lora=tmp_path / "adapter", **EXACT) as llm:
        np.testing.assert_allclose(llm.embed(PROMPT), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("base", "settings", "message"),
    [
        ({"num_hidden_layers": 2}, {}, "which the model lacks"),
        ({"hidden_size": 128}, {}, "It is for another model"),
        ({}, {"peft_type": "IA3"}, "sets peft_type to 'IA3'"),
        ({}, {"init_lora_weights": "pissa"}, "merge_and_unload"),
        ({}, {"lora_alpha": "much"}, "lora_alpha"),
        ({}, None, "takes a folder that PEFT saved"),
    ],
)
def test_an_adapter_that_would_be_merged_wrongly_is_refused(tmp_path, tiny_llama, base, settings, message):
    if settings is not None:
        adapt(AutoModelForCausalLM.from_pretrained(tiny_llama), tmp_path / "adapter")
        edit_json(tmp_path / "adapter/adapter_config.json", **settings)
    with pytest.raises(ModelError, match=message):
        LLM(write_checkpoint(tmp_path / "base", **base), lora=tmp_path / "adapter")
