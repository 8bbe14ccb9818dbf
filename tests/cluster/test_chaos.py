"""Random faults, each in the middle of eight answers. `--faults` and `--chaos-seed` make a longer or another run."""

import random
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, as_completed
from itertools import takewhile

import pytest

from tests.support.cluster import DUMMY, WIDE, Cluster, Stream, groups, node_status, requests
from tests.support.network import Network
from tests.support.processes import STATEFUL, wait_until

pytestmark = pytest.mark.slow

SLOW = [word for each in ("delay=0.004", "load_delay=0.1", "prefill_chunk=32") for word in ("--engine-option", each)]
LAYOUTS = [  # the head node's options, and the members of each stage that they give
    ([*STATEFUL, "--split", "2,2,2,2"], [["local"], ["a"], ["b"], ["c"]]),
    ([*WIDE, "--tensor-parallel", 2, "--split", "3,5"], [["local", "a"], ["b", "c"]]),
    ([*STATEFUL, "--split", "2,2,2,2"], [["local"], ["a"], ["b"], ["c"]]),
    ([*WIDE, "--tensor-parallel", 4], [["local", "a", "b", "c"]]),
]
HOSTS = {"a": "10.0.0.2", "b": "10.0.0.3", "c": "10.0.0.4"}
MEBIBYTES = {"a": 2, "b": 3, "c": 4}  # beside the head node's 2. The model takes 8, so it needs c, and a or b.
FAULTS = {"kill": 6, "kill two": 3, "kill all": 1, "stop": 3, "stutter and kill": 2, "freeze": 1, "cut": 1, "part": 1}
MOMENTS = ("decoding", "prefill", "loading")
TOKENS = 40
CLUSTERS = len(LAYOUTS)  # side by side, since most of a fault's time is spent waiting


class Chaos:
    def __init__(self, network, cluster, dice, options, stages):
        self.network, self.dice, self.seen = network, dice, Counter()
        self.stages = stages
        self.nodes = [
            cluster.node(name, *DUMMY, *SLOW, "--memory", f"{MEBIBYTES[name]}MiB", host=network.host(address))
            for name, address in HOSTS.items()
        ]
        self.head = cluster.head(self.nodes, *options, *SLOW, "--memory", "2MiB", host=network.host("10.0.0.1"))
        self._cut = self._parted = None

    def strike(self, fault):
        dice = self.dice
        first, second, third = dice.sample(self.nodes, 3)
        match fault:
            case "stop":
                first.process.send_signal(dice.choice([signal.SIGINT, signal.SIGTERM]))
                assert first.process.wait() == 0
            case "freeze":
                first.freeze()
                self.await_loss(first)
            case "cut":
                self.network.cut(HOSTS[first.name])
                self._cut = HOSTS[first.name]
                self.await_loss(first)
            case "part":
                self._parted = HOSTS["b"], HOSTS[dice.choice("ac")]
                self.network.isolate(*self._parted)
            case "stutter and kill":  # the second is frozen while the head recovers, too briefly to be dropped
                second.freeze()
                first.kill()
                time.sleep(dice.uniform(0, 1))
                second.thaw()
            case _:
                for node in (first, second, third)[: {"kill": 1, "kill two": 2, "kill all": 3}[fault]]:
                    node.kill()
                    time.sleep(dice.uniform(0, 0.05))

    def await_loss(self, node):
        wait_until(lambda: node_status(self.head, node.name)["state"] == "absent", pause=0.1)

    def outlast(self, streams, *, kills_loader):
        """Bring nodes back only if the answers need them."""
        events = set()
        while any(stream.thread.is_alive() for stream in streams):
            status = self.head.cluster()
            loading = {node["name"] for node in status["nodes"] if "loading" in (node.get("activity") or "")}
            if kills_loader and (loader := next((node for node in self.nodes if node.name in loading), None)):
                loader.kill()
                kills_loader = False
                events.add("kills during loading")
            elif "Waiting for" in (status["waiting_for"] or ""):
                self.heal()
                events.add("needed nodes")
            time.sleep(0.02 if kills_loader else 0.1)
        self.seen.update(events)

    def heal(self):
        if self._cut:
            self.network.mend(self._cut)
        if self._parted:
            self.network.isolate(*self._parted, on=False)
        self._cut = self._parted = None
        for node in self.nodes:
            node.thaw()
            if node.process.poll() is not None:
                node.kill()
                node.start()

    def run(self, fault, moment, bodies):
        """Return the answers. If a busy machine lets them end before the fault, they are asked for again."""
        head = self.head
        before, streams = head.cluster()["recoveries"], [Stream(head, body) for body in bodies]
        if moment == "prefill":
            wait_until(lambda: any(stream.pieces or stream.error for stream in streams) or self.load() == len(streams))
        else:
            wait_until(lambda: all(stream.pieces or stream.error for stream in streams))
            time.sleep(self.dice.uniform(0, 0.2))
        if any(len(stream.pieces) > TOKENS // 2 for stream in streams):
            for stream in streams:
                stream.result()
            return self.run(fault, moment, bodies)
        self.seen["faults during prefill"] += not all(stream.pieces for stream in streams)
        self.strike(fault)
        self.outlast(streams, kills_loader=moment == "loading")
        answers = [stream.result() for stream in streams]
        assert head.cluster()["recoveries"] > before
        self.heal()
        wait_until(lambda: groups(head) == self.stages, pause=0.1)
        return answers

    def load(self):
        return (status := self.head.cluster())["running"] + status["waiting"]


@pytest.mark.usefixtures("network")  # for its token, and its check of the platform
@pytest.mark.timeout(4 * 3600)
def test_every_answer_outlives_random_faults(alone, request):
    seed, count = request.config.getoption("chaos_seed"), request.config.getoption("faults")
    dice, deck = random.Random(seed), []
    while len(deck) < count:
        deck += dice.sample(list(FAULTS), sum(FAULTS.values()), counts=FAULTS.values())

    is_over = threading.Event()

    def work(index):
        with Network() as network, Cluster() as cluster:
            chaos = Chaos(network, cluster, random.Random(f"{seed} {index}"), *LAYOUTS[index])
            for number in takewhile(lambda _: not is_over.is_set(), range(index, count, CLUSTERS)):
                fault, moment = deck[number], MOMENTS[number % len(MOMENTS)]
                words = chaos.dice.randrange(30, 40) if moment == "prefill" else chaos.dice.randrange(6)
                bodies = requests(8, TOKENS, prompt=f"{number} {{}} {'long ' * words}:")
                assert chaos.run(fault, moment, bodies) == alone(bodies), f"Fault {number}: {fault}, during {moment}"
            return chaos.seen + Counter(recoveries=chaos.head.cluster()["recoveries"])

    with ThreadPoolExecutor(CLUSTERS) as pool:
        try:
            ended = as_completed([pool.submit(work, index) for index in range(CLUSTERS)])
            seen = sum((each.result() for each in ended), Counter(deck[:count]))
        finally:
            is_over.set()
    print(f"{dict(seen)}: {8 * count} answers unchanged")
    assert all(seen[each] for each in ("needed nodes", "faults during prefill", "kills during loading"))
