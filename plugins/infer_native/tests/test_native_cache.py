import ctypes
import mmap
import random
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

from infercore import Row
from infercore.llm import EngineFactory
from infercore.testing.rig import Piece, rigged
from infercore_native.cache import Cache, CacheKind, CacheNeed
from infercore_native.memory import Arena
from infercore_native.pages import Pages
from infercore_native.structures import PAGE
from tests.support.checkpoints import write_checkpoint

SIZE, WINDOW = mmap.PAGESIZE, 100
NEEDS = [CacheNeed(CacheKind.FULL, SIZE), CacheNeed(CacheKind.WINDOW, SIZE, WINDOW), CacheNeed(CacheKind.STATE, SIZE)]
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="It reads what Linux says of this process's memory.")


def test_forks_share_whole_pages_and_no_write_reaches_another_sequence():
    pages = Pages(Arena(), page_bytes=8)
    first = pages.extend("a", 150).tolist()
    ctypes.memset(first[1], 7, 8)
    pages.share("a", "b", 100)
    second = pages.extend("b", 101).tolist()
    assert (second[0] == first[0], second[1] in first, ctypes.string_at(second[1], 8)) == (True, False, b"\7" * 8)
    assert pages.extend("a", 151).tolist() == first
    pages.cut("a", 10)
    assert pages.extend("a", 11)[0] != second[0]  # a rewind into a shared page


def run(cache, texts):
    """Stands in for the kernels: checks that each row finds its own text, and writes the rest of it."""
    rows = [Row(name, start, len(text) - start) for name, (text, start) in texts.items()]
    for row, (text, start) in zip(cache.reserve(rows), texts.values(), strict=True):
        for table, oldest in ((row.full_pages, 0), (row.window_pages, max(start + 1 - WINDOW, 0))):
            pages = ctypes.cast(table, ctypes.POINTER(ctypes.POINTER(ctypes.c_int64)))
            assert [pages[i // PAGE][i % PAGE] for i in range(oldest, start)] == text[oldest:start]
            for i in range(start, len(text)):
                pages[i // PAGE][i % PAGE] = text[i]
        assert (ctypes.c_int64.from_address(row.state_before).value if row.state_before else 0) == sum(text[:start])
        ctypes.c_int64.from_address(row.state_after).value = sum(text)
    cache.trim(rows)


@pytest.mark.parametrize("seed", range(4))
def test_any_mix_of_forks_and_snapshots_reads_its_own_text_within_the_promised_memory(seed):
    chance, cache, texts, snapshots = random.Random(seed), Cache(NEEDS), {}, {}
    for step in range(250):
        name, rows = f"s{step}", {}
        if len(texts) < 2:
            texts[name] = []
        elif (source := chance.choice(list(texts))) and chance.random() < 0.3:
            is_move = chance.random() < 0.3
            (cache.move if is_move else cache.copy)(source, name, len(texts[source]))
            texts[name] = texts.pop(source) if is_move else texts[source]
        for held in (texts, snapshots):
            if len(held) > 4:
                cache.drop(gone := chance.choice(list(held)))
                del held[gone]
        for name, text in texts.items():
            if text and chance.random() < 0.4:
                continue
            usable = [key for key, saved in snapshots.items() if text[: len(saved)] == saved]
            if usable and chance.random() < 0.3:
                cache.share_state(key := chance.choice(usable), name, len(text := snapshots[key]))
            elif chance.random() < 0.05:
                text = []
            if text and chance.random() < 0.2:
                cache.share_state(name, key := f"{name}@{step}", len(text))
                snapshots[key] = text
            rows[name] = text + chance.choices(range(10**6), k=chance.choice([1, 1, 3, 64, 90])), len(text)
        run(cache, rows)
        texts |= {name: text for name, (text, _) in rows.items()}
        blocks = sum(-(-len(text) // PAGE) for text in texts.values())
        states = sum(1 + 2 + min(len(text), WINDOW) / PAGE for text in (*texts.values(), *snapshots.values()))
        assert cache.used_bytes <= SIZE * (blocks + states)
    for name in (*texts, *snapshots):
        cache.drop(name)
    assert cache.used_bytes == 0


def test_a_snapshot_for_each_step_copies_nothing_and_touches_no_new_memory():
    cache, states, tables = Cache(NEEDS), set(), set()
    cache.reserve([Row("a", 0, 1)])
    for start in range(1, 20):
        cache.drop("draft")
        before = cache.used_bytes
        cache.share_state("a", "draft", start)
        assert cache.used_bytes == before
        (row,) = cache.reserve([Row("a", start, 1)])
        assert row.state_before != row.state_after
        states.add(row.state_after)
        tables.add(ctypes.c_uint64.from_address(row.window_pages).value)
    assert (len(states), len(tables)) == (2, 1)


@on_linux
def test_scattered_pages_need_few_mappings_and_freed_ones_go_back_to_the_system():
    def mappings():
        return len(Path("/proc/self/maps").read_text().splitlines())

    arena, before = Arena(), mappings()
    addresses = [arena.take(4 * SIZE) for _ in range(4000)]
    for address in addresses:
        ctypes.memset(address, 1, 4 * SIZE)
    full = psutil.Process().memory_info().rss
    for address in addresses[::2]:
        arena.free(address)
    assert mappings() < before + 50
    assert full - psutil.Process().memory_info().rss > 0.9 * arena.used_bytes


@on_linux
def test_sliding_windows_hold_under_a_third_of_the_cache_at_16000_tokens(tmp_path):
    """The layers are Gemma 3's: five with a window of 1,024 to one without. The system says what is resident."""
    layers = {"num_hidden_layers": 6, "layer_types": ["sliding_attention"] * 5 + ["full_attention"]}
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1, "num_key_value_heads": 1}
    write_checkpoint(
        tmp_path, model_type="mistral", sliding_window=1024, max_position_embeddings=16384, **layers, **sizes
    )
    factory, text = EngineFactory(tmp_path, engine="native", threads=1, max_context=16384), [1, 2, 3, 4, 5] * 3200
    answers, held = [], []
    for snapshots in (False, True):
        with rigged(factory, factory.whole, snapshots=snapshots) as rig:
            answers.append(rig.prefill(Piece("a", text)))
            held.append(resident_bytes(rig.stage.engine._decoder.cache._arena))
            layout = rig.stage.capabilities.cache
    assert answers[0] == answers[1]
    assert held[1] < held[0] / 3
    (pool,) = layout.pools
    assert held[1] <= pool.token_size * len(text) + pool.state_of(len(text)) + 128 * pool.window_token_size


def resident_bytes(arena):
    total = 0
    for slab in {slab for slab, _, _ in arena._places.values()}:
        flags = np.zeros(-(-len(slab) // SIZE), np.uint8)
        assert (
            ctypes.CDLL(None).mincore(np.frombuffer(slab, np.uint8).ctypes, ctypes.c_size_t(len(slab)), flags.ctypes)
            == 0
        )
        total += SIZE * int((flags & 1).sum())
    return total
