"""Plugins that a process finds as if they were installed."""

import os


def installed(folder, source, name="mine"):
    """Return the variables with which a process finds this plugin."""
    (folder / f"{name}.py").write_text(source)
    (metadata := folder / f"{name}-1.dist-info").mkdir()
    (metadata / "METADATA").write_text(f"Name: {name}\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(f"[infercore]\n{name} = {name}\n")
    return {"PYTHONPATH": os.pathsep.join(filter(None, (str(folder), os.environ.get("PYTHONPATH"))))}
