"""`infercore engines`."""

import logging

from infercore.cli.terminal import printable


def engines() -> None:
    """List the engines, whether each is usable here, and if not, why."""
    from infercore.contract import EngineError
    from infercore.plugins.registry import EXTRAS, Registry, install_hint, usable_devices

    logging.getLogger("infercore").setLevel(logging.ERROR)  # the table reports plugins that failed
    registry = Registry.installed()
    rows = [("ENGINE", "STATUS", "DETAILS")]
    for name, engine in registry.engines.items():
        try:
            devices = f"devices: {', '.join(usable_devices(engine))}"
        except EngineError as error:
            rows.append((name, "unusable", str(error)))
        else:
            rows.append((name, "usable", "; ".join(filter(None, (engine.summary, devices)))))
    rows += [(name, "failed to load", reason) for name, reason in registry.failures.items()]
    present = {*registry.engines, *registry.failures}
    rows += [(name, "not installed", install_hint(name)) for name in EXTRAS if name not in present]
    widths = [max(len(row[column]) for row in rows) for column in range(2)]
    for name, status, details in rows:
        print(printable(f"{name:{widths[0]}}  {status:{widths[1]}}  {details}"))
    for command in registry.commands.values():
        print(printable(f"A plugin adds 'infercore {command.name}'. {command.summary}".strip()))
