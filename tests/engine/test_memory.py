from pathlib import Path

import pytest

from infercore import ConfigError, EngineConfig
from infercore.engine.sizes import parse_size


def capacity(memory=None, free_memory=10**9, device_memory=None, device_share=1.0):
    config = EngineConfig(
        model_id="m",
        threads=1,
        memory=memory,
        free_memory=free_memory,
        device_share=device_share,
        max_context=1000,
        max_sequences=8,
        cache_dir=Path(),
    )
    return config.kv_capacity(fixed_bytes=1000, bytes_per_token=10, device_memory=device_memory)


@pytest.mark.parametrize(
    ("text", "size"), [("4GiB", 2**32), ("4g", 2**32), ("1.5 MB", 1_500_000), ("500mib", 500 * 2**20), ("123", 123)]
)
def test_sizes_are_read_as_people_write_them(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["", "lots", "-1GB", "4 gigs"])
def test_other_text_is_no_size(text):
    with pytest.raises(ConfigError, match="4GiB"):
        parse_size(text)


def test_the_cache_takes_what_it_is_allowed_and_otherwise_half_of_what_is_free():
    assert capacity() == 8000
    assert capacity(memory=41_000) == 4000
    assert capacity(free_memory=41_000) == 2000
    assert capacity(free_memory=13_000) == 1000


def test_on_a_device_the_cache_takes_all_of_the_stages_share():
    assert capacity(free_memory=0, device_memory=41_000) == 4000
    assert capacity(device_memory=41_000, memory=21_000) == 2000
    assert capacity(device_memory=42_000, device_share=0.5) == 2000
    with pytest.raises(ConfigError, match="the device has 999 B"):
        capacity(device_memory=999)


def test_too_little_memory_gives_both_amounts():
    with pytest.raises(ConfigError, match=r"needs 3\.5 KiB of memory, and --memory allows 2\.0 KiB"):
        capacity(memory=2048)
