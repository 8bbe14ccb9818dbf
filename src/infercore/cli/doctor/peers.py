"""Calls each node as a head node would, and asks nothing of it. A node that is at work is not disturbed."""

import asyncio
import socket
from collections.abc import Iterator, Sequence
from contextlib import suppress

import infercore
from infercore.cli.doctor.findings import Finding
from infercore.cli.interrupts import run_async
from infercore.cluster.errors import LinkError, NodeError, plain
from infercore.cluster.net import transport, trust
from infercore.cluster.net.addresses import Address
from infercore.cluster.net.dialing import Dialer
from infercore.cluster.wire import facts
from infercore.contract import ConfigError

_PATIENCE_S = 15
_DISCOVERY_S = 3
_SLOW_S, _NARROW_BYTES_A_SECOND = 0.01, 5e6
_SAME_TOKEN = f"Give both machines the same {trust.VARIABLE}, and start the node again."
_REMEDIES = {
    transport.OTHER_TOKEN: _SAME_TOKEN,
    transport.NO_TOKEN: _SAME_TOKEN,
    transport.NOT_LISTENING: f"Start 'infercore node' there, with {trust.VARIABLE} set. Its log names its port.",
    transport.NO_ROUTE: "Check the address, and that both machines are on one network.",
    transport.SILENT: "Check that the machine is awake, and that its firewall lets this TCP port in.",
}


def check_peers(peers: Sequence[str], *, discover: bool) -> Iterator[Finding]:
    try:
        secret = trust.from_environment()
    except ConfigError as error:
        yield Finding("problem", "token", str(error))
        return
    if secret is not None:
        yield Finding("ok", "token", f"It is that of cluster {secret.cluster_id}. Every machine must show the same.")
    elif discover:
        yield Finding("problem", "token", "There is none, and discovery needs one.", trust.HOW_TO_GET_ONE)
    else:
        yield Finding("ok", "token", "There is none, so only nodes on this machine can be used.")
    yield from run_async(_check_all(peers, secret, discover))


async def _check_all(peers: Sequence[str], secret: trust.Trust | None, discover: bool) -> list[Finding]:
    dialer = Dialer(facts.greeting(socket.gethostname()), secret)
    findings, targets = [], [[text] for text in peers]
    if discover and secret is not None:
        targets += (found := await _discovered(secret))
        if not found:
            remedy = "Start 'infercore node --discover' with this token. Where multicast does not pass, use --peer."
            findings.append(Finding("problem", "discovery", "No node of this cluster was found.", remedy))
    return findings + await asyncio.gather(*(_check(dialer, texts) for texts in targets))


async def _discovered(secret: trust.Trust) -> list[list[str]]:
    from infercore.cluster.net.discovery import browse

    found: dict[str, tuple[Address, ...]] = {}
    with suppress(asyncio.TimeoutError):
        await asyncio.wait_for(browse(secret.cluster_id, found.__setitem__), _DISCOVERY_S)
    return [[*map(str, addresses)] for addresses in sorted(set(found.values())) if addresses]


async def _check(dialer: Dialer, texts: Sequence[str]) -> Finding:
    """`texts` are the addresses of one node."""
    subject = f"peer {plain(texts[0])}"
    try:
        addresses = [each for text in texts for each in await Address.parse(text).resolve()]
        connection, link = await asyncio.wait_for(dialer.fastest(addresses), _PATIENCE_S)
    except (NodeError, ConfigError, asyncio.TimeoutError) as error:
        cause = str(error) or transport.SILENT
        usual = "Check the address, and the node's log." if isinstance(error, LinkError) else ""  # others say their own
        return Finding("problem", subject, cause, _REMEDIES.get(cause, usual))
    await connection.close()
    version = plain(connection.node.version)
    text = (
        f"{plain(connection.node.name)} has infercore {version}, "
        f"{1000 * link.latency:.2f} ms away at {link.bandwidth / 1e6:.0f} MB/s."
    )
    if version != infercore.__version__:
        return Finding(
            "warning", subject, text, f"It can work with this one, but install {infercore.__version__} there."
        )
    if link.latency > _SLOW_S or link.bandwidth < _NARROW_BYTES_A_SECOND:
        return Finding(
            "warning", subject, text, "Every token crosses this slow link. Use a cable, or a nearer machine."
        )
    return Finding("ok", subject, text)
