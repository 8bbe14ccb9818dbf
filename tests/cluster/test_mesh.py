"""A group's collective, and the sockets beneath it."""

import asyncio
import socket
import ssl
import threading
from contextlib import closing

import numpy as np
import pytest

from infercore.cluster.errors import LinkError
from infercore.cluster.group import probe
from infercore.cluster.group.frames import Kind, framed
from infercore.cluster.group.mesh import Mesh
from infercore.cluster.group.sockets import TICKET_BYTES, GroupListener, dial
from infercore.cluster.net.addresses import Address
from infercore.cluster.net.trust import Trust, new_token
from infercore.contract import EngineError, UnavailableError
from tests.support.groups import meshes, together
from tests.support.processes import wait_until

LARGE = 8 * 2**20  # far more than a socket's buffers hold


def gathered(mesh, value, size=4):
    parts = np.zeros((mesh.group.size, size), np.uint8)
    parts[mesh.group.rank] = value
    mesh.all_gather([part.data for part in parts])
    return [set(np.unique(part).tolist()) for part in parts]


def begin_step(mesh):
    if mesh.group.rank:
        assert mesh.next_step() == b"step"
    else:
        mesh.post_step(b"step")


@pytest.mark.parametrize("size", [1, LARGE])
def test_every_member_gets_every_part_in_the_order_of_the_ranks(size):
    with meshes((1, 1, 1)) as members:
        assert together(members, lambda mesh: gathered(mesh, 7 + mesh.group.rank, size)) == [[{7}, {8}, {9}]] * 3


@pytest.mark.parametrize("size", [4, LARGE])
@pytest.mark.parametrize("failing", [0, 1, 2])
def test_the_members_fall_back_into_line_after_one_fails_in_the_middle_of_a_step(failing, size):
    def work(mesh):
        begin_step(mesh)
        gathered(mesh, 1, size)
        if mesh.group.rank != failing:
            with pytest.raises(EngineError, match=f"On {'abc'[failing]}: {'No room' if failing else 'It gave up'}"):
                gathered(mesh, 2, size)
            assert mesh.culprit == failing
        elif failing:
            mesh.post_failure("No room")
        begin_step(mesh)
        return gathered(mesh, 3, size)

    with meshes((1, 1, 1)) as members:
        assert together(members, work) == [[{3}] * 3] * 3


@pytest.mark.parametrize("size", [4, LARGE])
@pytest.mark.parametrize("closed", [[0, 1], [2]], ids=["it is frozen, and the others are told", "it dies"])
def test_members_that_wait_for_another_in_an_exchange_let_go(closed, size):
    def wait(mesh):
        with pytest.raises(UnavailableError):
            gathered(mesh, 1, size)

    with meshes((1, 1, 1)) as members:
        told = []
        for mesh in members[:2]:
            mesh.on_break(lambda mesh=mesh: told.append(mesh.group.rank))
        waiting = threading.Thread(target=together, args=(members[:2], wait))
        waiting.start()
        wait_until(lambda: all(mesh.is_waiting for mesh in members[:2]))
        for rank in closed:
            members[rank].close()
        waiting.join()
        assert sorted(told) == [0, 1]


def test_a_member_that_leaves_is_at_fault_unless_another_left_first():
    with meshes((1, 1)) as (first, second):
        second.leave("Out of memory")
        first.leave("A peer has gone")
        assert (first.fault, second.fault) == (None, "Out of memory")


@pytest.mark.parametrize(
    ("sent", "error"),
    [(framed(Kind.PART, 0, b"12345"), EngineError), (b"\2" + bytes(8) + b"\xff" * 4, UnavailableError)],
)
def test_a_part_of_another_size_is_refused(sent, error):
    ours, theirs = socket.socketpair()
    with theirs, closing(Mesh(0, (1, 1), "ab", {1: ours})) as mesh:
        theirs.sendall(sent)
        with pytest.raises(error):
            gathered(mesh, 1)


async def test_only_a_holder_of_the_token_is_let_in_and_the_link_is_tls():
    token, ticket = new_token(), b"t" * TICKET_BYTES
    listener = GroupListener(Address("127.0.0.1", 0), Trust(token), {probe.TICKET: probe.answer})
    address = Address("127.0.0.1", listener.port)

    def without_a_certificate():
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        with context.wrap_socket(socket.create_connection((address.host, address.port))) as stranger:
            stranger.sendall(probe.TICKET)
            if not stranger.recv(1):
                raise ConnectionError

    try:
        for trust in (Trust(new_token()), None):
            with pytest.raises(LinkError, match="port for groups"):
                await asyncio.to_thread(probe.measure, address, trust)
        with pytest.raises((ssl.SSLError, ConnectionError)):
            await asyncio.to_thread(without_a_certificate)
        assert (await asyncio.to_thread(probe.measure, address, Trust(token))).latency > 0
        with (
            await asyncio.to_thread(dial, address, Trust(token), ticket) as ours,
            await listener.claim(ticket) as theirs,
        ):
            assert ours.version() == theirs.version() == "TLSv1.3"
    finally:
        await listener.close()
