"""Whatever is wrong with the prefix cache on disk costs a recompute and a line in the log."""

import errno
import os
import shutil

import pytest
from xxhash import xxh3_64_hexdigest

from infercore.runtime.disk import files
from infercore.runtime.disk.folder import SUBFOLDER, PrefixFolder
from infercore_dummy import StatefulEngine
from tests.support.disk import DENSE, HYBRID, SAMPLED, answers, complaints, dummy, reused, stored, text
from tests.support.engines import Poisoned, Stateful

PROMPT = text(1000)
DAMAGES = {
    "checksum does not match": lambda data, _: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:],
    "checksum does not": lambda _, other: other,
    "size is not": lambda data, _: data[:-1],
    "its size is": lambda data, _: data[:12] + b"\xff" * 4 + data[16:],
    "size is not what": lambda data, _: data[:24] + b"\xff" * 8 + data[32:],
    "header is damaged": lambda *_: b"",
    "version 2": lambda data, _: data[:8] + b"\2" + data[9:],
}


@pytest.mark.parametrize("reason", DAMAGES)
async def test_a_damaged_block_is_computed_and_written_again(tmp_path, caplog, reason):
    await reused(DENSE, tmp_path, PROMPT)
    other, _, _, path, *_ = stored(tmp_path)
    path.write_bytes(DAMAGES[reason](path.read_bytes(), other.read_bytes()))
    assert [await reused(DENSE, tmp_path, PROMPT) for _ in range(2)] == [[384], [896]]
    (line,) = complaints(caplog)
    assert reason in line
    assert path.name in line


@pytest.mark.parametrize(("pattern", "kept"), [("*", 999), ("*.turn", 896)])
async def test_one_recompute_mends_all_that_is_damaged(tmp_path, caplog, pattern, kept):
    """Where the blocks are sound, the new snapshot is at the end of those."""
    await reused(HYBRID, tmp_path, PROMPT)
    for path in stored(tmp_path, pattern):
        path.write_bytes(path.read_bytes()[:-1])
    assert [await reused(HYBRID, tmp_path, PROMPT) for _ in range(2)] == [[0], [kept]]
    assert len(complaints(caplog)) == 1


async def test_a_file_that_another_process_evicts_during_a_restore(tmp_path, caplog, monkeypatch):
    await reused(DENSE, tmp_path, PROMPT)
    doomed, read = stored(tmp_path)[5], PrefixFolder.read
    monkeypatch.setattr(PrefixFolder, "read", lambda *given: (doomed.unlink(missing_ok=True), read(*given))[1])
    assert await reused(DENSE, tmp_path, PROMPT) == [640]
    assert ["No such file" in line for line in complaints(caplog)] == [True]


async def test_a_full_disk_leaves_nothing_half_written(tmp_path, caplog, monkeypatch):
    def fill(file, *_):
        file.write(b"half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(files, "write", fill)
    assert await reused(HYBRID, tmp_path, PROMPT) == [0]
    assert ["No space left" in line for line in complaints(caplog)] == [True]
    assert stored(tmp_path) == []


async def test_a_prompt_beyond_the_size_limit_keeps_its_beginning(tmp_path, caplog):
    await reused(DENSE, tmp_path, PROMPT, prefix_cache_size=30_000)
    assert ["--prefix-cache-size" in line for line in complaints(caplog)] == [True]
    assert await reused(DENSE, tmp_path, PROMPT) == [384]


async def test_what_a_killed_writer_left_is_deleted_but_not_what_another_is_writing(tmp_path):
    (folder := tmp_path / SUBFOLDER).mkdir()
    old, new = (folder / f"{digit * 32}.partial" for digit in "01")
    for path in (old, new):
        path.write_bytes(files.MAGIC)
    os.utime(old, (0, 0))
    await reused(DENSE, tmp_path, PROMPT)
    assert stored(tmp_path, "*.partial") == [new]


async def test_the_folder_may_be_deleted_at_any_time(tmp_path, caplog):
    async with dummy(HYBRID, folder := tmp_path / "cache") as llm:
        shutil.rmtree(folder)
        await llm.generate(PROMPT, SAMPLED)
    assert (await reused(HYBRID, folder, PROMPT), complaints(caplog)) == ([999], [])


@pytest.mark.parametrize("method", ["read_cache", "write_cache"])
async def test_an_engine_that_fails_to_export_or_import(tmp_path, caplog, monkeypatch, method):
    def fail(*_):
        raise MemoryError

    monkeypatch.setattr(StatefulEngine, method, fail)
    await reused(DENSE, tmp_path, PROMPT)
    await answers(llm := Stateful(prefix_cache_dir=tmp_path), PROMPT)
    assert len(llm.engines[0].caches) == 1
    assert await reused(DENSE, tmp_path, PROMPT) == [0]
    assert {"MemoryError" in line for line in complaints(caplog)} == {True}


async def test_a_sound_file_whose_numbers_fail_a_row_is_written_again(tmp_path):
    class PoisonedByImports(Poisoned):
        def write_cache(self, sequence_id, *given):
            self.poisoned.add(sequence_id)
            super().write_cache(sequence_id, *given)

    (cold,) = await answers(dummy(DENSE, tmp_path), PROMPT)
    before = {path: path.stat().st_ino for path in stored(tmp_path)}
    for index, path in enumerate(before):  # so that no inode is used again
        os.link(path, tmp_path / str(index))
    (result,) = await answers(Stateful(PoisonedByImports, prefix_cache_dir=tmp_path), PROMPT)
    assert result.tokens == cold.tokens
    assert [path.stat().st_ino != inode for path, inode in before.items()] == [True] * 7


async def test_version_1_of_the_files_stays_as_users_have_stored_it(tmp_path):
    """A change here makes every saved prefix miss."""
    await reused(HYBRID, tmp_path, "a" * 700)
    written = [(path.name, xxh3_64_hexdigest(path.read_bytes())) for path in stored(tmp_path)]
    assert written[-2:] == [
        ("9306918b3f235e9fc614ab9034513a9b-640.block", "e4ceb9508ba8f145"),
        ("e16ef6899834c8cc3d934a3735ee9481-699.turn", "84f4521623953701"),
    ]
