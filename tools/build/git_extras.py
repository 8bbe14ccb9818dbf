"""When pip builds from a git URL, points each extra at the same commit of the same repository.

pip caches the wheel of a `git+URL@COMMIT` and deletes the clone, so on a second install a local path would be gone.
"""

import subprocess
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

_PIP_SCRATCH = ("pip-install-", "pip-req-build-", "pip-wheel-")


class GitExtras(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        clone = Path(self.root)
        made_by_pip = clone.name.startswith(_PIP_SCRATCH) or clone.parent.name.startswith(_PIP_SCRATCH)
        if not (made_by_pip and (clone / ".git").is_dir()):
            return
        origin = self._git("remote", "get-url", "origin").replace("file:///", "file://localhost/")  # for pip < 24.1
        commit = self._git("rev-parse", "HEAD")
        for folder in sorted((clone / "plugins").glob("infer_*")):
            extra = folder.name.removeprefix("infer_")
            url = f"git+{origin}@{commit}#subdirectory=plugins/{folder.name}"
            build_data["dependencies"].append(f"infercore-{extra} @ {url} ; extra == '{extra}'")

    def _git(self, *arguments: str) -> str:
        return subprocess.check_output(["git", *arguments], cwd=self.root, text=True).strip()
