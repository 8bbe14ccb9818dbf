"""Machines and cables, made of Linux network namespaces. Nothing sent in them reaches a real network."""

import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from itertools import count
from pathlib import Path

import httpx

# A socket file is seen from every namespace, so it lets a test reach a server on another host's loopback.
_RELAY = """
import asyncio, contextlib, sys

async def pour(reader, writer):
    with contextlib.closing(writer), contextlib.suppress(OSError):
        while data := await reader.read(65536):
            writer.write(data)

async def relay(reader, writer):
    far_reader, far_writer = await asyncio.open_connection("127.0.0.1", int(sys.argv[2]))
    await asyncio.gather(pour(reader, far_writer), pour(far_reader, writer))

async def main():
    server = await asyncio.start_unix_server(relay, sys.argv[1])
    print(flush=True)
    await server.serve_forever()

asyncio.run(main())
"""


class Host:
    """Commands that begin with `prefix` run on it."""

    def __init__(self, network, unshare):
        self._network = network
        self.pid = network.hold([*unshare, "sh", "-c", "echo; exec cat"]).pid
        as_user = [] if os.geteuid() == 0 else ["--user", "--preserve-credentials"]
        self.prefix = ["nsenter", "--target", str(self.pid), "--net", *as_user]
        self.run("ip link set lo up")

    def run(self, command):
        path = f"{os.environ['PATH']}:/usr/sbin:/sbin"
        subprocess.run([*self.prefix, *command.split()], check=True, env=os.environ | {"PATH": path})

    def transport_to(self, url):
        path = Path(self._network.enter_context(tempfile.TemporaryDirectory()), "relay")
        self._network.hold([*self.prefix, sys.executable, "-c", _RELAY, path, url.rpartition(":")[2]])
        return httpx.HTTPTransport(uds=str(path))


class Network(ExitStack):
    """A switch for each /24."""

    def __enter__(self):
        self._switch = Host(self, ["unshare", "--net", *([] if os.geteuid() == 0 else ["--map-root-user"])])
        self._numbers, self._bridges, self._ports = count(), {}, {}
        return self

    def host(self, *addresses):
        host = Host(self, [*self._switch.prefix, "unshare", "--net"])
        for address in addresses:
            self.plug(host, address)
        return host

    def plug(self, host, address):
        if (subnet := address.rpartition(".")[0]) not in self._bridges:
            self._bridges[subnet] = bridge = f"lan{next(self._numbers)}"
            self._switch.run(f"ip link add {bridge} up type bridge mcast_snooping 0")
        self._ports[address] = port = f"port{next(self._numbers)}"
        self._switch.run(f"ip link add {port} up type veth peer name to-{port} netns {host.pid}")
        self.mend(address)
        host.run(f"ip address add {address}/24 dev to-{port}")
        host.run(f"ip link set to-{port} up")

    def cut(self, address):
        """Packets vanish, and the host is not told."""
        self._switch.run(f"ip link set {self._ports[address]} nomaster")

    def mend(self, address):
        self._switch.run(f"ip link set {self._ports[address]} master {self._bridges[address.rpartition('.')[0]]}")

    def isolate(self, *addresses, on=True):
        """These cannot reach each other, but can reach the rest."""
        for address in addresses:
            self._switch.run(f"ip link set {self._ports[address]} type bridge_slave isolated {'on' if on else 'off'}")

    def throttle(self, address, rate):
        """Limit what reaches `address` to a rate such as 10mbit."""
        self._switch.run(f"tc qdisc add dev {self._ports[address]} root tbf rate {rate} burst 16kb latency 200ms")

    def hold(self, command):
        """Start a process that lasts as long as the network, and wait for its first line."""
        process = self.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        self.callback(process.kill)
        assert process.stdout.readline(), "These tests need network namespaces. See CONTRIBUTING.md."
        return process
