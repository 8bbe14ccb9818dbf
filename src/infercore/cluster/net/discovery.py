"""Finds a cluster's nodes on the local network, by multicast DNS. It only suggests addresses: TLS decides."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from zeroconf import InterfaceChoice, IPVersion, ServiceStateChange, Zeroconf
from zeroconf.asyncio import AsyncServiceBrowser, AsyncServiceInfo, AsyncZeroconf

from infercore.cluster import tasks
from infercore.cluster.net.addresses import MAX_ADDRESSES, Address, own_hosts, reachable_at

logger = logging.getLogger(__name__)

SERVICE = "_infercore._tcp.local."

_CHECK_INTERFACES_S = 2
_ASK_AGAIN_S = 10  # an announcement may have been lost, or made while the network was cut
_RESOLVE_MS = 3000
_MAX_RESOLVING = 256


async def announce(cluster_id: str, node_id: str, listening: Address) -> None:
    """Announce a node until this is cancelled, and then withdraw it."""

    async def register(zeroconf: AsyncZeroconf) -> None:
        info = AsyncServiceInfo(
            SERVICE,
            f"{cluster_id}-{node_id}.{SERVICE}",
            port=listening.port,
            server=f"infercore-{node_id}.local.",  # not the host's name, which another machine may have too
            parsed_addresses=[address.host for address in reachable_at(listening)],
        )
        # The name is random, so there is no need to ask first whether it is taken.
        await (await zeroconf.async_register_service(info, cooperating_responders=True))
        await asyncio.Future()

    await _on_every_interface(register, loopback_only=listening.is_loopback)


async def browse(cluster_id: str, tell: Callable[[str, tuple[Address, ...]], None]) -> None:
    """Until this is cancelled, `tell` each node's key and addresses. One that has withdrawn has none."""

    async def resolve(zeroconf: Zeroconf, name: str) -> None:
        info = AsyncServiceInfo(SERVICE, name)
        # A node that died did not withdraw. Its name lingers for an hour, and its addresses for two minutes.
        hosts = info.parsed_addresses() if await info.async_request(zeroconf, _RESOLVE_MS) else []
        tell(name, tuple(sorted(Address(host, info.port) for host in hosts if info.port))[:MAX_ADDRESSES])

    async def watch(responder: AsyncZeroconf) -> None:
        resolving: dict[str, asyncio.Task[None]] = {}

        def on_change(zeroconf: Zeroconf, service_type: str, name: str, state_change: ServiceStateChange) -> None:
            for other in [other for other, task in resolving.items() if other == name or task.done()]:
                resolving.pop(other).cancel()
            if state_change is ServiceStateChange.Removed:
                tell(name, ())
            elif name.startswith(f"{cluster_id}-") and len(resolving) < _MAX_RESOLVING:
                resolving[name] = asyncio.create_task(resolve(zeroconf, name))

        try:
            while True:  # a browser asks only when it starts
                async with AsyncServiceBrowser(responder.zeroconf, SERVICE, handlers=[on_change]):
                    await asyncio.sleep(_ASK_AGAIN_S)
        finally:
            await tasks.stop(resolving.values())

    await _on_every_interface(watch, loopback_only=False)


async def _on_every_interface(work: Callable[[AsyncZeroconf], Awaitable[None]], *, loopback_only: bool) -> None:
    """Run `work`, and again from the start whenever this machine's addresses change."""

    async def run() -> None:
        try:
            interfaces = ["127.0.0.1"] if loopback_only else InterfaceChoice.All
            async with AsyncZeroconf(interfaces, ip_version=IPVersion.V4Only) as zeroconf:
                await work(zeroconf)
        except (OSError, RuntimeError) as error:
            logger.warning("Discovery does not work on this network (%s). Use --peer.", error)
            await asyncio.Future()

    async def changed(before: list[str]) -> None:
        while own_hosts() == before:  # noqa: ASYNC110
            await asyncio.sleep(_CHECK_INTERFACES_S)

    while True:
        await tasks.first_of(run(), changed(own_hosts()))
