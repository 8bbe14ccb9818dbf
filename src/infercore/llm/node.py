"""A node, for programs: what `infercore node` and launchers run."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager

from infercore.llm.options import Options
from infercore.plugins import Registry


@asynccontextmanager
async def lend(
    *,
    listen: str | None = None,
    group_port: int | None = None,
    name: str | None = None,
    token: str | None = None,
    discover: bool = False,
    model: str | None = None,
    engine: str | None = None,
    device: str | None = None,
    threads: int | None = None,
    memory: int | str | None = None,
    engine_options: Mapping[str, str] | None = None,
    registry: Registry | None = None,
) -> AsyncIterator[str]:
    """Be a node for as long as the block lasts. The block is given `HOST:PORT`, with the port that was taken.

    The arguments are the options of `infercore node`. `token` takes the place of `INFERCORE_CLUSTER_TOKEN`, and
    `registry` that of the installed plugins.
    """
    from infercore.cluster.net.trust import Trust, from_environment  # here, since gRPC is slow to load
    from infercore.cluster.node import lifetime
    from infercore.cluster.node.admission import JobAcceptor

    trust = from_environment() if token is None else Trust(token)
    device_config = Options(
        device=device, threads=threads, memory=memory, engine_options=engine_options or {}
    ).device_config
    acceptor = JobAcceptor(registry or Registry.installed(), engine, model, device_config)
    async with lifetime.lend(
        acceptor, trust, listen=listen, name=name, discover=discover, group_port=group_port
    ) as address:
        yield str(address)
