"""What is reused, and what waits for what, through `AsyncLLM`."""

import asyncio

import pytest

from infercore import AsyncLLM, Capabilities, SamplingParams
from infercore.runtime import prefill
from infercore.runtime.pipeline import limits_of
from infercore.runtime.plan import Limits
from infercore.runtime.stage import StageInfo
from infercore.testing.checkpoint import write_checkpoint, write_hybrid
from tests.support.engines import Stateful, until

FEW = SamplingParams(max_tokens=4, ignore_eos=True)
NATIVE = {"engine": "native", "dtype": "float32", "threads": 1}
# Like Qwen's, it opens the reasoning of the next answer, and keeps only that which follows the last user message.
FORGETFUL = """
{%- set last = namespace(user=0) -%}
{%- for m in messages if messages %}{% if m.role == 'user' %}{% set last.user = loop.index %}{% endif %}{% endfor -%}
{%- for m in messages -%}
[{{ m.role }}]
{%- if m.role == 'assistant' and loop.index > last.user %}<think>{{ m.reasoning_content }}</think>{% endif -%}
{{ m.content }}</s>
{%- endfor -%}
[assistant]<think>"""


def dummy(model, **options):
    return AsyncLLM(model, engine="dummy", engine_options=options)


@pytest.mark.parametrize("model", ["dummy-stateful", "dummy-recurrent"])
async def test_a_hundred_chats_in_rotation_all_hit(model):
    chats = [[{"role": "user", "content": f"{number} is the number of this chat."}] for number in range(100)]
    async with dummy(model) as llm:
        assert llm.max_sequences == 32
        earlier = [await llm.chat(chat, FEW) for chat in chats]
        for chat, before in zip(chats, earlier, strict=True):
            result = await llm.chat([*chat, before.message, {"role": "user", "content": "And?"}], FEW)
            assert result.usage.cached_tokens >= before.usage.prompt_tokens - 1


@pytest.mark.parametrize("model", ["dummy-stateful", "dummy-recurrent"])
async def test_answers_that_share_a_prompt_share_its_room(model):
    params = SamplingParams(max_tokens=64, n=8, seed=1)
    async with dummy(model, kv_tokens="2560", shared_blocks="64") as llm:
        with await llm.submit([[7] * 1800], params) as generation:
            most = max([llm.status()["running"] async for _ in generation])
        status = llm.status()
    assert (most, status["preemptions"]) == (8, 0)
    assert status["stages"][0]["steps"] < 1800 / 256 + 64 + 8


@pytest.mark.parametrize("n", [1, 8])
async def test_a_short_request_passes_long_prompts_and_those_that_wait_for_them(n):
    async with Stateful(prefill_chunk=16, delay=0.0002) as llm:
        with await llm.submit([[letter] * 4000 for letter in b"abc"], SamplingParams(max_tokens=1, n=n)):
            await until(lambda: llm.status()["stages"][0]["steps"] > 3)
            before = llm.status()["stages"][0]["steps"]
            await llm.generate([1, 2], SamplingParams(max_tokens=2))
            assert llm.status()["stages"][0]["steps"] - before < 6


def test_the_oldest_prompt_gets_half_the_budget_and_the_shortest_the_rest():
    assert prefill.share(16, [900, 800, 3, 700], newcomers=1) == [7, 0, 3, 6]
    assert prefill.share(16, [900], newcomers=0) == [16]
    assert prefill.share(1, [900, 800], newcomers=1) == [0, 1]


def test_prompts_get_less_of_a_step_where_a_position_costs_more():
    def budget(cost, streams, chunk=128):
        sizes = {"kv_tokens": 1, "max_sequences": 1, "max_queue": 1}
        return prefill.prompt_budget(Limits(**sizes, prefill_chunk=chunk, fork=True, prompt_cost=cost), streams)

    assert budget(0.15, 0) == 128 > budget(0.06, 8) > budget(0.06, 1) > budget(0.15, 1) == 16
    assert budget(None, 256, chunk=1024) > 2 * 256  # or a full batch of short answers could not be kept full


def test_a_prompt_is_costed_as_drafts_are_unless_its_stage_says_less():
    def cost(*stages):
        infos = [
            StageInfo(engine_name="e", shard=None, capabilities=Capabilities(rewind=True, **each)) for each in stages
        ]
        return limits_of(infos, 8, 1, 1).prompt_cost

    moe = {"draft_cost": 0.2, "prompt_cost": 0.005}
    assert (cost(moe), cost(moe, {"draft_cost": 0.1}), cost(moe, {})) == (0.005, 0.1, None)


@pytest.mark.parametrize("kind", ["hybrid", "window"])
async def test_a_fifth_turn_computes_only_the_last_answer_and_the_new_message(tmp_path, kind):
    model = (
        write_hybrid(tmp_path)
        if kind == "hybrid"
        else write_checkpoint(tmp_path, model_type="mistral", sliding_window=24)
    )
    (model / "chat_template.jinja").write_text(FORGETFUL)
    system = {"role": "system", "content": "You are a model with a long and rather dull system prompt."}
    params, chat = SamplingParams(max_tokens=20, temperature=1, seed=1, ignore_eos=True), [system]
    async with AsyncLLM(model, **NATIVE) as llm:
        for turn in range(5):
            chat.append({"role": "user", "content": f"Question {turn}"})
            result = await llm.chat(chat, params)
            answer = {"role": "assistant", "content": f"Answer {turn}", "reasoning_content": result.reasoning_content}
            chat.append(answer)
        computed = await llm.detokenize(result.prompt_tokens[result.usage.cached_tokens :])
        other = await llm.chat([system, {"role": "user", "content": "Something else"}], params)
    assert computed == "Answer 3</s>[user]Question 4</s>[assistant]<think>"
    assert other.usage.cached_tokens == len(f"[system]{system['content']}") + 1 + len("[user]")
    async with AsyncLLM(model, **NATIVE) as cold:
        assert (await cold.chat(chat[:-1], params)).tokens == result.tokens


async def test_a_place_where_prompts_keep_branching_gets_a_snapshot():
    async with dummy("dummy-recurrent") as llm:
        results = [(await llm.generate("x" * 300 + letter * 100, FEW))[0] for letter in "abc"]
        together = await asyncio.gather(*(llm.generate("y" * 600 + letter * 100, FEW) for letter in "abc"))
    assert [result.usage.cached_tokens for result in results] == [0, 0, 300]
    assert [result.usage.cached_tokens for (result,) in together] == [0, 600, 600]
