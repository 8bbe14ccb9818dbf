"""Links a member to the rest of its group. Each calls those of a higher rank, so the head node needs no open port."""

import hashlib
import socket
from contextlib import ExitStack

from infercore.cluster import tasks
from infercore.cluster.errors import NodeError, plain
from infercore.cluster.group.mesh import Mesh
from infercore.cluster.group.sockets import GroupListener, dial
from infercore.cluster.net.addresses import Address
from infercore.cluster.net.trust import Trust
from infercore.cluster.wire import node_pb2 as pb


async def join(wiring: pb.GroupWiring, trust: Trust | None, listener: GroupListener | None) -> Mesh:
    """Raise a NodeError if some member cannot be reached. Only a leader can do without a `listener`."""
    rank, members = wiring.rank, wiring.members
    if not (rank < len(members) > 1 and all(each.share for each in members)):
        raise NodeError("It was given no place in a group.")

    async def link(other: int) -> None:
        ticket = hashlib.sha256(wiring.key + f"{min(rank, other)} {max(rank, other)}".encode()).digest()
        if other < rank:
            assert listener is not None
            connection = await listener.claim(ticket)
        else:
            address = Address(Address.parse(members[other].link.next_address).host, members[other].group_port)
            connection = await tasks.detached(dial, address, trust, ticket)
        sockets[other] = undo.enter_context(connection)

    sockets: dict[int, socket.socket] = {}
    with ExitStack() as undo:
        await tasks.all_of(link(other) for other in range(len(members)) if other != rank)
        undo.pop_all()
    return Mesh(rank, [each.share for each in members], [plain(each.name) for each in members], sockets)
