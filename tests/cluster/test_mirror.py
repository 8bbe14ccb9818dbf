import asyncio
import shutil

import pytest

from infercore.cluster.weights.mirror import Mirror
from infercore.engine.checksums import verify
from infercore.models.source import CONFIG, SMALL_FILES
from tests.support.checkpoints import write_checkpoint
from tests.support.damage import damage


class FolderOrigin:
    def __init__(self, folder):
        self.folder, self.reads = folder, 0

    async def read(self, file, start, length):
        self.reads += 1
        return (self.folder / file).read_bytes()[start : start + length]


async def start(model, cache):
    """Return how many reads a node's start makes."""
    origin, mirror = FolderOrigin(model), Mirror(cache, "model", "0", (model / CONFIG).read_bytes())
    sizes = {name: (model / name).stat().st_size for name in SMALL_FILES if (model / name).exists()}
    await mirror.fetch(await mirror.open(sizes, origin, origin), origin, lambda *_: None)
    return origin.reads


def contents(cache):
    return {path: path.read_bytes() for path in sorted(cache.rglob("*")) if path.is_file()}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), indexed=True, num_hidden_layers=1)


async def test_damage_to_any_file_or_record_is_made_good_with_one_warning(model, tmp_path, caplog):
    await start(model, tmp_path)
    sound = contents(tmp_path)
    assert await start(model, tmp_path) == 0
    for path in sound:
        caplog.clear()
        damage(path)
        assert await start(model, tmp_path) <= 2, path  # a header takes two
        assert contents(tmp_path) == sound, path
        assert [message.partition(" ")[2] for message in caplog.messages] == [
            "is damaged, so it will be fetched again."
        ]


async def test_files_of_the_first_release_are_kept_unchecked_but_for_a_header_that_does_not_parse(model, tmp_path):
    await start(model, tmp_path)
    for folder in list(tmp_path.rglob("checksums")):
        shutil.rmtree(folder)
    old = contents(tmp_path)
    assert (await start(model, tmp_path), contents(tmp_path)) == (0, old)
    damage(header := next(tmp_path.glob("**/original/[0-9a-f]*.json")), 0)
    assert (await start(model, tmp_path), header.read_bytes()) == (2, old[header])


async def test_nodes_that_share_a_folder_leave_every_file_sound(model, tmp_path, caplog):
    await asyncio.gather(*(start(model, tmp_path) for _ in range(3)))
    assert {verify(path) for path in contents(tmp_path) if path.parent.name != "checksums"} == {"sound"}
    assert not caplog.messages
