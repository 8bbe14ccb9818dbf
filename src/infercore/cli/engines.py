"""`infercore engines`."""

import logging

from infercore.cli.terminal import printable, table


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
    print(printable("\n".join(table(rows))))
    for launcher in registry.launchers.values():
        print(printable(f"A plugin adds '--launcher {launcher.name}'. {launcher.summary}".strip()))
    for command in registry.commands.values():
        print(printable(f"A plugin adds 'infercore {command.name}'. {command.summary}".strip()))
