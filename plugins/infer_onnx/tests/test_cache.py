import sys

import psutil
import pytest

from infercore_onnx.cache import KVCache


def test_growing_keeps_what_is_cached():
    cache = KVCache(layers=2, kv_heads=2, head_dim=8, max_context=3000)
    cache.reserve("a", 10)
    for index, view in enumerate(cache.views(range(1))):
        view[0, :, :10] = index + 1
    cache.copy("a", "b", 6)
    assert (cache.reserve("c", 2500), cache.capacity) == (2, 3000)
    for index, view in enumerate(cache.views(range(2))):
        assert (view[0, :, :10] == index + 1).all()
        assert (view[1, :, :6] == index + 1).all()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux takes pages back at once")
def test_memory_follows_the_cached_tokens():
    def resident_mib():
        return (psutil.Process().memory_info().rss - before) / 2**20

    before = psutil.Process().memory_info().rss
    cache = KVCache(layers=4, kv_heads=8, head_dim=64, max_context=8192)  # 16 KiB a token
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
