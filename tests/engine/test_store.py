import os
import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from xxhash import xxh3_64

from infercore import ConfigError
from infercore.engine import Store, checksums
from infercore.engine.checksums import verify
from tests.support.damage import damage

DATA = random.Random(0).randbytes(25 * 2**19 + 5)  # enough for three threads, with a ragged end


def is_written(folder):
    """Start as a new process would, and say whether the file had to be made."""
    calls = []
    assert Store(folder).ensure("a.bin", lambda file: calls.append(file.write(DATA)), len(DATA)).read_bytes() == DATA
    return bool(calls)


@pytest.fixture
def path(tmp_path):
    assert is_written(tmp_path)
    return tmp_path / "a.bin"


@pytest.fixture
def record(path):
    return path.parent / "checksums/a.bin.v1"


@pytest.mark.parametrize("threads", [1, 2, 3])
def test_the_record_has_the_documented_format_on_any_threads(path, record, threads, monkeypatch):
    monkeypatch.setattr(checksums, "_threads", lambda: threads)
    digests = b"".join(xxh3_64(DATA[start : start + 2**19]).digest() for start in range(0, len(DATA), 2**19))
    assert record.read_text() == f"{xxh3_64(digests).hexdigest()}\n"
    assert verify(path) == "sound"


@pytest.mark.parametrize("offset", [0, 2**19, len(DATA) // 2, len(DATA) - 1])
def test_one_changed_bit_is_made_good_with_one_warning(path, offset, caplog):
    damage(path, offset)
    assert [is_written(path.parent), is_written(path.parent)] == [True, False]
    assert caplog.messages == [f"{path} is damaged, so it will be made again."]


@pytest.mark.parametrize("has_record", [True, False])
def test_a_file_is_read_into_memory_only_if_its_size_is_right(path, record, has_record):
    if not has_record:
        record.unlink()
    assert (store := Store(path.parent)).has(path.name, len(DATA))
    assert not store.read(path.name, memoryview(bytearray(len(DATA) - 1)))
    assert store.read(path.name, memoryview(room := bytearray(len(DATA))))
    assert room == DATA


def test_a_read_that_meets_damage_says_so_and_works_once_the_file_is_made_again(path, caplog):
    damage(path)
    store, room = Store(path.parent), memoryview(bytearray(len(DATA)))
    assert not store.read(path.name, room)
    store.ensure(path.name, lambda file: file.write(DATA), len(DATA))
    assert (store.read(path.name, room), room.tobytes() == DATA, len(caplog.messages)) == (True, True, 1)


def test_a_file_is_read_once_however_often_it_is_asked_for(path, monkeypatch):
    assert (store := Store(path.parent)).has(path.name, len(DATA))
    monkeypatch.delattr(checksums, "verify")
    assert store.has(path.name, len(DATA))


@pytest.mark.parametrize("content", [b"", b"12ab", bytes(17), b"\xff" * 17])
def test_a_file_whose_record_is_damaged_is_not_trusted(path, record, content):
    record.write_bytes(content)
    assert [is_written(path.parent), is_written(path.parent)] == [True, False]


def test_a_file_of_the_first_release_is_used_and_never_declared_sound(path, record):
    shutil.rmtree(record.parent)
    assert (is_written(path.parent), verify(path)) == (False, "unchecked")


@pytest.mark.parametrize("was_damaged", [False, True])
@pytest.mark.parametrize("fatal", ["a.bin.v1", "a.bin"])
def test_a_kill_at_either_rename_leaves_no_file_that_passes_unchecked(path, record, fatal, was_damaged, monkeypatch):
    def replace(source, target):
        if target.name == fatal:
            raise SystemExit
        os.replace(source, target)

    if was_damaged:
        damage(path)
    else:
        path.unlink()
        record.unlink()
    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", replace)
        with pytest.raises(SystemExit):
            is_written(path.parent)
    assert (is_written(path.parent), verify(path)) == (True, "sound")
    assert {each.name for each in path.parent.iterdir()} <= {"a.bin", "checksums", "lock"}


def test_of_several_starts_at_once_one_replaces_a_damaged_file(path):
    damage(path)
    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(is_written, [path.parent] * 4)) == 1


def test_a_folder_that_cannot_be_written_serves_only_sound_files(path):
    (lock := path.with_name("lock")).unlink(missing_ok=True)
    lock.mkdir()  # permissions would not stop root
    assert not is_written(path.parent)
    damage(path)
    with pytest.raises(ConfigError, match="INFERCORE_CACHE_DIR"):
        is_written(path.parent)


@pytest.mark.parametrize("pattern", ["graph-*", "checksums/graph-*"])
def test_a_file_of_unknown_size_is_checked_too(tmp_path, pattern, caplog):
    path = Store(tmp_path).ensure_made("graph", ".onnx", lambda: b"nodes")
    damage(next(tmp_path.glob(pattern)))
    assert Store(tmp_path).ensure_made("graph", ".onnx", lambda: b"nodes") == path
    assert (path.read_bytes(), verify(path), len(caplog.messages)) == (b"nodes", "sound", 1)
