"""Runs the checks, and prints what they find."""

import logging
from itertools import chain
from typing import Annotated

import typer

from infercore.cli.options import option, repeatable
from infercore.cli.terminal import printable


def doctor(
    peer: Annotated[list[str] | None, repeatable("peer", "A node to check.", "HOST:PORT")] = None,
    discover: Annotated[bool, option("discover", "Check the nodes on the local network too.")] = False,
) -> None:
    """Check the engines, the devices, the caches and any peers, and say how to mend what is wrong."""
    from infercore.cli.doctor.machine import check_machine
    from infercore.cli.doctor.peers import check_peers

    logging.getLogger("infercore").setLevel(logging.ERROR)  # the findings say it all
    verdicts = []
    for finding in chain(check_machine(has_nodes=bool(peer or discover)), check_peers(peer or [], discover=discover)):
        verdicts.append(finding.verdict)
        remedy = f"\n{'':9}{finding.remedy}" if finding.remedy else ""
        print(printable(f"{finding.verdict:9}{finding.subject}: {finding.text}{remedy}"), flush=True)
    print(f"\nProblems: {verdicts.count('problem')}. Warnings: {verdicts.count('warning')}.")
    if "problem" in verdicts:
        raise typer.Exit(1)
