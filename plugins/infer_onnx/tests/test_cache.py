import sys

import psutil
import pytest

from infercore_onnx.cache import KVCache


def test_growing_keeps_what_is_cached():
    cache = KVCache([(2, 2, 8), (2, 1, 16)], max_context=3000, max_slots=4)
    cache.reserve("a", 10)
    for index, view in enumerate(cache.views(range(1))):
        view[0, :, :10] = index + 1
    cache.copy("a", "b", 6)
    assert (cache.reserve("c", 2500), cache.capacity) == (2, 3000)
    for index, view in enumerate(cache.views(range(2))):
        assert (view[0, :, :10] == index + 1).all()
        assert (view[1, :, :6] == index + 1).all()


@pytest.mark.parametrize("max_slots", [1, 2])
def test_sequences_beyond_the_slots_are_parked_and_come_back_as_they_were(max_slots):
    def cached(name, length):
        slot = cache.reserve(name, length)
        assert slot < 2
        return [view[0, :, :length] for view in cache.views(range(slot, slot + 1))]

    cache = KVCache([(2, 2, 8), (2, 1, 16)], max_context=3000, max_slots=max_slots)
    for mark, name in enumerate("abcde"):
        for index, view in enumerate(cached(name, 300 * (mark + 1))):
            view[:] = 10 * mark + index
    cache.copy("a", "copied", 7)
    cache.move("b", "moved", 9)
    cache.drop("c")
    assert len(cache) == 5
    assert len(set(cache.reserve_all({"d": 1201, "a": 301}))) == 2
    for name, mark, length in (("a", 0, 300), ("copied", 0, 7), ("moved", 1, 9), ("d", 3, 1200), ("e", 4, 1500)):
        assert all((view == 10 * mark + index).all() for index, view in enumerate(cached(name, length)))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux takes pages back at once")
def test_memory_follows_the_cached_tokens():
    def resident_mib():
        return (psutil.Process().memory_info().rss - before) / 2**20

    before = psutil.Process().memory_info().rss
    cache = KVCache([(2, 8, 64)] * 4, max_context=8192, max_slots=16)  # 16 KiB a token
    for name in "abcdefgh":
        cache.reserve(name, 1)
    cache.reserve("a", 8192)
    assert resident_mib() < 20
    bound = cache.views(range(1))
    for view in bound:
        view[:] = 1
    cache.reserve("one too many for the slots", 1)
    assert 120 < resident_mib() < 150
    cache.move("a", "next", 2048)
    assert 25 < resident_mib() < 55
    assert all((view[0, :, :2048] == 1).all() for view in cache.views(range(1)))
    cache.drop("next")
    assert resident_mib() < 20
