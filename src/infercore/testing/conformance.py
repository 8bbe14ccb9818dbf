"""The checks. Each skips by what an engine says that it can do, and never by its name."""

import gc
import random
import subprocess
import sys
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import psutil
import pytest

from infercore.contract import CachePart, EngineError, Fork, ModelError, SamplerSettings, SamplingParams, TokenLogprob
from infercore.engine import machine
from infercore.llm import LLM, EngineFactory
from infercore.plugins import Registry
from infercore.sampling import NumpySampler, Steering
from infercore.testing.checkpoint import WINDOWED, write_checkpoint, write_hybrid
from infercore.testing.reference import reference_logits
from infercore.testing.rig import Answer, Piece, Rig, rigged

_TOLERANCE = 1e-3  # of a log-probability in float32
_CONTEXT, _SEQUENCES = 320, 32
_LEAK_ROUNDS, _MEMORY_NOISE = 5, 12 * 2**20
_LIST_NEW_MODULES = """
import importlib, sys, infercore.llm, infercore.plugins
sys.path[:] = sys.argv[2:]
before = set(sys.modules)
infercore.plugins.Registry().register(importlib.import_module(sys.argv[1]))
print(*set(sys.modules) - before)
"""


class EngineConformance:
    """Subclass this under a name that begins with `Test`, and override the fixture `options`."""

    @pytest.fixture
    def options(self) -> Mapping[str, Any]:
        """The keyword arguments with which `LLM` runs your engine in float32, such as `{"engine": "mine"}`.

        `model` is `checkpoint`, unless you name one that the engine has built in.
        """
        raise NotImplementedError(f"{type(self).__name__} needs a fixture named options.")

    @pytest.fixture(scope="class")
    @classmethod
    def checkpoint(cls, tmp_path_factory: pytest.TempPathFactory) -> Path:
        """A tiny random Llama with grouped heads, biases and a head of its own."""
        return write_checkpoint(tmp_path_factory.mktemp("llama"), attention_bias=True, tie_word_embeddings=False)

    @pytest.fixture
    def llm_options(
        self, options: Mapping[str, Any], checkpoint: Path, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
    ) -> dict[str, Any]:
        monkeypatch.setenv("INFERCORE_CACHE_DIR", str(tmp_path))
        sizes = {"max_context": _CONTEXT, "max_sequences": _SEQUENCES, "threads": 1}
        return {"model": checkpoint, "dtype": "float32", **sizes, **options}

    @pytest.fixture
    def factory(self, llm_options: dict[str, Any]) -> EngineFactory:
        return EngineFactory(**llm_options)

    @pytest.fixture
    def loaded(self, factory: EngineFactory) -> Iterator[Rig]:
        with rigged(factory, factory.whole) as rig:
            _require(rig.stage.capabilities.generates is None, "It generates by itself.")
            yield rig

    @pytest.fixture(params=["window", "state"])
    def snapshotting(
        self, request: pytest.FixtureRequest, options: Mapping[str, Any], llm_options: dict[str, Any], tmp_path: Path
    ) -> Iterator[Rig]:
        """The engine as the scheduler loads it, on a model whose cache need not be cut anywhere."""
        if "model" not in options:
            folder = tmp_path / "model"
            model = write_hybrid(folder) if request.param == "state" else write_checkpoint(folder, **WINDOWED)
            llm_options = llm_options | {"model": model}
        try:
            factory = EngineFactory(**llm_options)
        except ModelError as error:
            _require(" lacks" not in str(error), str(error))
            raise
        with rigged(factory, factory.whole, snapshots=True) as rig:
            able = rig.stage.capabilities
            _require(able.fork and able.cache.trimmable_length is not None, "Its cache needs no snapshots.")
            yield rig

    def test_it_matches_the_reference(self, loaded: Rig, factory: EngineFactory, checkpoint: Path) -> None:
        _require(factory.config.model_id == str(checkpoint), "It runs a model of its own.")
        text = _text(loaded, 200)
        logits = reference_logits(checkpoint, text)
        whole = [*text, int(logits[-1].argmax())]
        scores = (TokenLogprob.from_logits(row, token).logprob for row, token in zip(logits, whole[1:], strict=True))
        _same([loaded.prefill(Piece("a", text, scores=True))], [Answer(whole[-1], tuple(scores) * loaded.has_logits)])

    def test_split_equals_whole(self, factory: EngineFactory) -> None:
        layers = factory.whole.n_layers
        _require(layers > 1, "The model has one layer.")
        with rigged(factory, factory.whole) as rig:
            _require(rig.stage.capabilities.generates is None, "It generates by itself.")
            a, b = _text(rig, 22), _text(rig, 9)
            steps = [[Piece("a", a[:20], scores=True)], [Piece("a", a[:21], 20), Piece("b", b)], [Piece("a", a, 21)]]
            expected = [rig.answers(*pieces) for pieces in steps]
        *earlier, last = pairwise(sorted({0, 1, layers - 1, layers}))
        states: list[Any] = [None] * len(steps)
        for start, end in earlier:
            with rigged(factory, replace(factory.whole, start_layer=start, end_layer=end - 1)) as rig:
                states = [np.copy(rig.step(*step, hidden=x).hidden) for step, x in zip(steps, states, strict=True)]  # type: ignore[arg-type]
        with rigged(factory, replace(factory.whole, start_layer=last[0])) as rig:
            for pieces, hidden, answers in zip(steps, states, expected, strict=True):
                _same(rig.answers(*pieces, hidden=hidden), answers)

    def test_incremental_equals_prefill(self, loaded: Rig) -> None:
        text = _text(loaded, 270)
        for start, end in pairwise([0, 1, 2, 7, 63, 64, 65, 66, 255, 256, 257, 270]):  # across likely page sizes
            settings = None if end == 7 else SamplerSettings()  # as for an unfinished prompt
            answers = [loaded.prefill(Piece("a", text[:end], start, settings))]
            _same(answers, [loaded.cold(text[:end]) if settings else Answer(None, ())])

    def test_step_equals_the_four_methods(self, loaded: Rig) -> None:
        engine, shard = loaded.stage.engine, loaded.stage.shard
        text: list[int] = []
        for new in (loaded.wait(engine.encode(shard, "Hello")).tolist(), *(_text(loaded, n) for n in (1, 7, 1, 4, 9))):
            result, text = loaded.infer("a", new), text + new
            (token,) = np.ravel(loaded.wait(engine.sample(result[None]))).tolist()
            scores = (TokenLogprob.from_logits(result[-1], token).logprob,) if loaded.has_logits else ()
            _same([Answer(token, scores)], [loaded.cold(text)])
        assert isinstance(loaded.wait(engine.decode(shard, np.array(text))), str)

    def test_interleaved_requests_stay_apart(self, loaded: Rig) -> None:
        chance, texts = (
            random.Random(0),
            {name: _text(loaded, 100 + index) for index, name in enumerate(_names(loaded))},
        )
        cached, asked = dict.fromkeys(texts, 0), []
        for _ in range(12):
            names = chance.sample(list(texts), chance.randint(1, len(texts)))
            pieces = [Piece(n, texts[n][: cached[n] + chance.choice([1, 1, 1, 8])], cached[n]) for n in names]
            cached |= {piece.sequence_id: len(piece.text) for piece in pieces}
            asked.append((pieces, loaded.answers(*pieces)))
        loaded.step(releases=list(texts))
        for pieces, answers in asked:
            _same(answers, [loaded.cold(piece.text) for piece in pieces])

    def test_a_fork_equals_a_cold_run(self, loaded: Rig) -> None:
        _require(loaded.stage.capabilities.fork, "It cannot fork.")
        a = _text(loaded, 41)
        b, c = a[:17] + _text(loaded, 5), a[:33] + _text(loaded, 1)
        loaded.prefill(Piece("a", a[:40]))
        answers = loaded.answers(Piece("b", b, 17), forks=[Fork("a", "b", 17)])
        answers += loaded.answers(Piece("a", a, 40))  # the source is untouched
        answers += loaded.answers(Piece("c", c, 33), forks=[Fork("a", "c", 33)], releases=["a"])
        answers += loaded.answers(Piece("b", [*b, 1], len(b)))  # and its end does not touch its forks
        loaded.step(releases=["b", "c"])
        _same(answers, [loaded.cold(text) for text in (b, a, c, [*b, 1])])

    def test_a_rewind_equals_a_cold_run(self, loaded: Rig) -> None:
        _require(loaded.stage.capabilities.rewind, "It cannot rewind.")
        text = _text(loaded, 80)
        loaded.prefill(Piece("a", text))
        for kept, added in ((79, 1), (30, 4), (33, 1), (0, 2)):
            text = text[:kept] + _text(loaded, added)
            _same(loaded.answers(Piece("a", text, kept)), [loaded.cold(text)])

    def test_going_back_to_a_snapshot_equals_a_cold_run(self, snapshotting: Rig) -> None:
        rig = snapshotting
        a = _text(rig, 203)
        b, c, d = a[:70] + _text(rig, 5), a[:150] + _text(rig, 1), a[:70] + _text(rig, 90)
        rig.prefill(Piece("a", a[:70], settings=None))
        rig.prefill(Piece("a", a[:150], 70, save="early"))
        rig.answers(Piece("a", a[:151], 150, save="late"))  # a step from which an engine may run ahead
        rig.prefill(Piece("a", a[:200], 151))
        rig.answers(Piece("a", a[:201], 200))
        answers = rig.answers(Piece("b", b, 70, restore="early"), forks=[Fork("a", "b", 70)])
        answers += rig.answers(Piece("e", a, 201), forks=[Fork("a", "e", 201)])  # its end needs no snapshot
        answers += rig.answers(Piece("a", a[:202], 201), releases=["e"])  # the source is untouched
        answers += rig.answers(Piece("c", c, 150, restore="late"), forks=[Fork("a", "c", 150)], releases=["a"])
        rig.step(releases=["late"])
        answers += [rig.prefill(Piece("c", d, 70, restore="early"))]  # a rewind, to a snapshot that has been used
        answers += rig.answers(Piece("b", [*b, 1], len(b)), releases=["early", "c"])
        answers += rig.answers(Piece("b", c[:9]))  # and the beginning needs no snapshot
        rig.step(releases=["b"])
        _same(answers, [rig.cold(text) for text in (b, a, a[:202], c, d, [*b, 1], c[:9])])

    def test_a_state_that_is_gone_is_not_made_up(self, snapshotting: Rig) -> None:
        rig, text = snapshotting, _text(snapshotting, 150)
        for row in (Piece("a", text[:80], 60), Piece("a", text[:80], 70, restore="kept")):
            rig.prefill(Piece("a", text[:70]))
            rig.prefill(Piece("a", text, 70, save="kept"))
            rig.step(releases=["kept"])
            with pytest.raises(EngineError):
                rig.step(row)
            rig.step(releases=["a"])

    def test_an_imported_cache_equals_a_cold_run(self, loaded: Rig) -> None:
        able = loaded.stage.capabilities
        _require(able.cache_format is not None and able.cache.trimmable_length is None, "It exports no plain cache.")
        _check_export(loaded)

    def test_an_imported_snapshot_equals_a_cold_run(self, snapshotting: Rig) -> None:
        _require(snapshotting.stage.capabilities.cache_format is not None, "It exports no cache.")
        _check_export(snapshotting)

    def test_drafts_are_accepted_as_far_as_they_are_what_single_steps_draw(self, loaded: Rig) -> None:
        able = loaded.stage.capabilities
        _require(able.rewind and able.draft_cost is not None, "It checks no drafts.")
        settings, text = SamplerSettings(temperature=1.5, seed=3), _text(loaded, 60)
        for _ in range(8):
            text.append(loaded.cold(text, settings).token or 0)
        loaded.prefill(Piece("a", text[:59], settings=None))
        for start, right, wrong in ((59, 0, 2), (60, 2, 1), (63, 3, 0)):
            end = start + 1 + right
            drafted = text[:end] + [(text[end] + 1) % loaded.vocab_size] * wrong
            (output,) = loaded.step(Piece("a", drafted, start, settings, drafts=right + wrong)).outputs
            assert list(output.tokens) == text[start + 1 : end + 1]
            assert len(output.logprobs) == len(output.tokens) * loaded.has_logits

    def test_a_released_sequence_is_forgotten(self, loaded: Rig) -> None:
        first, second = _text(loaded, 12), _text(loaded, 5)
        expected = loaded.infer("fresh", second)
        loaded.infer("a", first)
        for request_id in ("a", "a", "unknown"):
            loaded.wait(loaded.stage.engine.release(request_id))
        np.testing.assert_allclose(loaded.infer("a", second), expected, atol=_TOLERANCE)
        loaded.step(Piece("b", first[:11]))
        loaded.step(releases=["b", "unknown"])
        with pytest.raises(EngineError):  # a stage that has lost a cache must not make one up
            loaded.step(Piece("b", first, 11))

    def test_release_frees_memory(self, loaded: Rig) -> None:
        """Fills the cache and empties it, again and again. It sees only this process, or a cache that runs out."""
        able, text = loaded.stage.capabilities, _text(loaded, 256)
        count = min(_SEQUENCES, able.max_sequences or _SEQUENCES, (able.kv_tokens or sys.maxsize) // len(text))
        used = []
        for turn in range(_LEAK_ROUNDS):
            names = [f"{turn}-{index}" for index in range(count)]
            for name in names:
                loaded.prefill(Piece(name, text))
            loaded.step(releases=names)
            gc.collect()
            machine.return_freed_memory()
            used.append(psutil.Process().memory_info().rss)
        assert used[-1] - used[0] < _MEMORY_NOISE

    def test_seeds_repeat_and_draw_what_every_engine_draws(self, loaded: Rig) -> None:
        _require(loaded.has_logits, "It has no logits.")
        text, drawn = _text(loaded, 6), set()
        logits = loaded.infer("a", text)
        controls: list[dict[str, Any]] = [{}, {"top_k": 3}, {"top_p": 0.6}, {"min_p": 0.3}, {"vocab_size": 110}]
        for index, control in enumerate(controls * 6):
            settings = SamplerSettings(temperature=1.5, seed=index * 2**59 + 7, choice=index % 3, **control)
            (token,) = NumpySampler(settings, len(text)).sample(logits)
            assert [loaded.cold(text, settings).token for _ in range(2)] == [token, token], settings
            drawn.add(token)
        assert len(drawn) > 1

    def test_each_row_of_a_batch_is_sampled_by_its_own_settings_and_position(self, loaded: Rig) -> None:
        _require(loaded.has_logits, "It has no logits.")
        texts = {name: _text(loaded, 10 + index) for index, name in enumerate(_names(loaded))}
        logits = {name: [loaded.infer(name, [token])[-1] for token in text] for name, text in texts.items()}
        for name in texts:
            loaded.wait(loaded.stage.engine.release(name))
        chosen = [SamplerSettings(temperature=[2, 0, 5, 1][i], seed=i + 1, top_k=[0, 0, 20, 5][i]) for i in range(4)]
        for start, end in pairwise([0, *range(2, 10)]):
            pieces = [Piece(n, texts[n][:end], start, chosen[i], alternatives=i) for i, n in enumerate(texts)]
            for index, (piece, answer) in enumerate(zip(pieces, loaded.answers(*pieces), strict=True)):
                row = logits[piece.sequence_id][end - 1]
                exact = TokenLogprob.from_logits(row, NumpySampler(chosen[index], end).sample(row).item(), index)
                _same([answer], [Answer(exact.token, (exact.logprob,), tuple(token for token, _ in exact.top))])

    def test_a_steered_row_draws_what_its_sampler_does_and_reports_the_models_own_log_probability(
        self, loaded: Rig
    ) -> None:
        _require(loaded.has_logits, "It has no logits.")
        text, size = _text(loaded, 12), loaded.vocab_size
        logits = [loaded.infer("whole", [token])[-1] for token in text]
        loaded.wait(loaded.stage.engine.release("whole"))
        for start, end in pairwise([0, *range(4, 12)]):
            settings = SamplerSettings(temperature=end % 2, seed=end, vocab_size=size)
            allowed = np.packbits(np.arange(size) % 11 == end - 1, bitorder="little")
            steering = Steering(repeated=np.arange(0, size, 2), repetition_penalty=3, allowed=allowed)
            steerings = {"a": steering if end % 3 else None, "b": None}  # running ahead with this row would be wrong
            pieces = [Piece(n, text[:end], start, settings, steering=steerings[n]) for n in _names(loaded)[:2]]
            for piece, answer in zip(pieces, loaded.answers(*pieces), strict=True):
                token = NumpySampler(settings, end, piece.steering).sample(logits[end - 1]).item()
                _same([answer], [Answer(token, (TokenLogprob.from_logits(logits[end - 1], token).logprob,))])

    def test_a_batch_through_the_scheduler_equals_each_prompt_alone(self, llm_options: dict[str, Any]) -> None:
        prompts, params = ["One", "Two words", "Two more words " * 8], SamplingParams(max_tokens=12, temperature=0)
        one_at_a_time: dict[str, Any] = llm_options | {"max_sequences": 1}
        with LLM(**one_at_a_time) as llm:
            alone = [result.tokens for result in llm.generate(prompts, params)]
        with LLM(**llm_options) as llm:
            assert [result.tokens for result in llm.generate(prompts * 2, params)] == alone * 2
        assert any(alone)

    def test_importing_the_plugin_imports_no_framework(
        self, llm_options: dict[str, Any], factory: EngineFactory
    ) -> None:
        plugin = (llm_options.get("registry") or Registry.installed()).origins[factory.spec.name]
        if not isinstance(plugin, ModuleType):
            pytest.skip("The plugin is an object, not a module.")
        command = [sys.executable, "-c", _LIST_NEW_MODULES, plugin.__name__, *sys.path]
        packages = {name.partition(".")[0] for name in subprocess.check_output(command, text=True).split()}
        assert packages - sys.stdlib_module_names - {plugin.__name__.partition(".")[0], "infercore", "numpy"} == set()


def _check_export(rig: Rig) -> None:
    """Exports from the middle of a sequence that has gone on, and imports into a new one and into a fork."""
    able, text, length = rig.stage.capabilities, _text(rig, 260), 203
    cut, has_state = 128 - 128 % able.cache.block_size, able.cache.trimmable_length is not None
    rig.prefill(Piece("a", text[:length], settings=None))
    rig.prefill(Piece("a", text, length, save="kept"))
    first, rest = ({part: rig.export("a", part)} for part in (CachePart(0, cut), CachePart(cut, length)))
    state = {part: rig.export("kept", part) for part in [CachePart(length, length, is_state=True)] * has_state}
    rig.step(releases=["a", "kept"])
    rig.cold(_text(rig, 270))  # what was exported is a copy, so this does not overwrite it
    with pytest.raises(EngineError):
        rig.export("a", CachePart(0, cut))
    with pytest.raises(EngineError):
        rig.restore("gap", rest, length)
    b, c = text[:length] + _text(rig, 9), text[:length] + _text(rig, 1)
    rig.restore("b", first | rest | state, length)
    answers = rig.answers(Piece("b", b, length))
    rig.step(forks=[Fork("b", "c", cut)] * able.fork)
    rig.restore("c", ({} if able.fork else first) | rest | state, length)
    answers += rig.answers(Piece("b", [*b, 1], len(b)), Piece("c", c, length))
    rig.step(releases=["b", "c"])
    _same(answers, [rig.cold(each) for each in (b, [*b, 1], c)])


def _require(condition: bool, otherwise: str) -> None:
    if not condition:
        pytest.skip(otherwise)


def _names(rig: Rig) -> str:
    """One for each of up to four sequences."""
    return "abcd"[: rig.stage.capabilities.max_sequences]


def _text(rig: Rig, length: int) -> list[int]:
    """The same for the same length."""
    return random.Random(length).choices(range(rig.vocab_size), k=length)


def _same(actual: list[Answer], expected: list[Answer]) -> None:
    assert [(each.token, each.likeliest) for each in actual] == [(each.token, each.likeliest) for each in expected]
    for one, other in zip(actual, expected, strict=True):
        assert one.logprobs == pytest.approx(other.logprobs, abs=_TOLERANCE)
