"""Groups whose members are threads of the test, on real sockets."""

import copy
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from itertools import combinations

import numpy as np

from infercore.cluster.group.mesh import Mesh
from infercore.testing.rig import rigged


@contextmanager
def meshes(shares):
    sockets = [{} for _ in shares]
    for one, other in combinations(range(len(shares)), 2):
        sockets[one][other], sockets[other][one] = socket.socketpair()
    names = "abcdefgh"[: len(shares)]
    with ExitStack() as held:
        yield [held.enter_context(closing(Mesh(rank, shares, names, own))) for rank, own in enumerate(sockets)]


def together(members, work):
    """Return what `work` gives for each mesh. If one fails, the others are let go."""

    def run(mesh):
        try:
            return work(mesh)
        except BaseException as error:
            faults.append(error)
            mesh.close()

    faults = []
    with ThreadPoolExecutor(len(members)) as pool:
        results = list(pool.map(run, members))
    if faults:
        raise faults[0]
    return results


def group_logits(factory, shares, pieces):
    """Return the leader's logits for these pieces of one sequence."""

    def member(mesh):
        own = copy.copy(factory)
        own.config = replace(factory.config, group=mesh.group)
        with rigged(own, factory.whole) as rig:
            logits = [rig.infer("a", piece) for piece in pieces]
            mesh.all_gather([memoryview(bytearray(1)) for _ in shares])  # so that none hangs up on another
        return logits

    with meshes(shares) as members:
        return np.concatenate(together(members, member)[0])
