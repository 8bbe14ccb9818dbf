"""A node's place in one group."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from google.protobuf.message import DecodeError

from infercore.cluster import tasks
from infercore.cluster.group.mesh import Mesh
from infercore.cluster.net.dialing import Dialer
from infercore.cluster.node.onward import Onward
from infercore.cluster.step import Step
from infercore.cluster.wire import node_pb2 as pb
from infercore.cluster.worker import Worker
from infercore.contract import UnavailableError


class Membership:
    def __init__(self, epoch: int, mesh: Mesh) -> None:
        self.epoch, self.mesh = epoch, mesh
        self._watches: list[Onward] = []
        self._following: list[asyncio.Task[None]] = []

    async def watch(self, wiring: pb.GroupWiring, dialer: Dialer) -> None:
        """Hold an idle gRPC stream beside each socket that it dialled. Its pings tell a cut link from a slow member."""
        for member in wiring.members[wiring.rank + 1 :]:
            self._watches.append(await Onward.open(dialer, member.link, self.mesh.close))

    def follow(self, worker: Worker, decode: Callable[[pb.Step], Step]) -> None:
        """Run the leader's steps until the group breaks."""

        async def run() -> None:
            thread, loop = ThreadPoolExecutor(1, "infercore-group"), asyncio.get_running_loop()
            try:
                with suppress(UnavailableError, DecodeError):
                    while True:
                        message = await loop.run_in_executor(thread, self.mesh.next_step)
                        await worker.follow(decode(pb.Step.FromString(message)))
            finally:
                self.mesh.close()
                thread.shutdown(wait=False)

        self._following.append(asyncio.create_task(run()))

    async def close(self) -> None:
        self.mesh.close()
        await tasks.stop(self._following)
        for watch in self._watches:
            await watch.close()
