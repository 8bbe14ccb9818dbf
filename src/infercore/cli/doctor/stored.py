"""Checks the converted and fetched weights against their checksums."""

from collections.abc import Iterator
from fnmatch import fnmatch
from pathlib import Path

from infercore.cli.doctor.findings import Finding
from infercore.engine.checksums import RECORDS, verify

_SUBJECT = "stored files"


def check_stored(cache: Path) -> Iterator[Finding]:
    sound, unchecked = 0, []
    for path in sorted(cache.glob("*/**/*")):
        if not path.is_file() or path.parent.name == RECORDS or path.name == "lock" or path.name.endswith("partial"):
            continue
        if (state := verify(path)) == "damaged":
            remedy = "The next start that needs it replaces it, or you can delete it. If this recurs, check the disk."
            yield Finding("problem", "damaged file", f"{path} does not match its checksum.", remedy)
        elif state == "sound":
            sound += 1
        elif fnmatch(path.relative_to(cache).as_posix(), "*/v[0-9]*/*/*"):  # in a model's folder
            unchecked.append(path)
    text = f"{sound} match their checksums"
    if unchecked:
        folders = sorted({cache.joinpath(*path.relative_to(cache).parts[:3]) for path in unchecked})
        remedy = f"To have them made again with checksums, delete {', '.join(map(str, folders))}"
        yield Finding("warning", _SUBJECT, f"{text}, and {len(unchecked)} from an earlier version have none.", remedy)
    else:
        yield Finding("ok", _SUBJECT, text)
