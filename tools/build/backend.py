"""The build backend: hatchling, with extras that find the plugins of the source tree being installed.

Metadata cannot hold a relative path, and a plain name would send pip to an index, where someone else may own it.
pip resolves a source tree from the metadata that the `prepare_*` hooks write. So only that copy gets local paths,
and wheels keep the version pins of `pyproject.toml`.
"""

import re
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from zipfile import ZipFile

from hatchling.build import (
    build_editable,
    build_sdist,
    build_wheel,
    get_requires_for_build_editable,
    get_requires_for_build_sdist,
    get_requires_for_build_wheel,
)

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_editable",
    "prepare_metadata_for_build_wheel",
]


def prepare_metadata_for_build_wheel(metadata_directory: str, config_settings: dict[str, Any] | None = None) -> str:
    with TemporaryDirectory() as scratch, ZipFile(Path(scratch) / build_wheel(scratch)) as wheel:
        (member,) = (name for name in wheel.namelist() if name.endswith(".dist-info/METADATA"))
        metadata = Path(wheel.extract(member, metadata_directory))
    text = metadata.read_text("utf-8")
    if not re.search(r"^Requires-Dist: \S+ @ git\+", text, re.MULTILINE):  # else git_extras.py has named them
        for folder in Path("plugins").resolve().glob("infer_*"):
            name = folder.name.replace("infer_", "infercore-")
            # A URL ends only at white space, so one must come before the marker.
            text = re.sub(rf"^(Requires-Dist: {name})==[^;\s]+", rf"\1 @ {folder.as_uri()} ", text, flags=re.MULTILINE)
        metadata.write_text(text, "utf-8")
    return metadata.parent.name


prepare_metadata_for_build_editable = prepare_metadata_for_build_wheel
