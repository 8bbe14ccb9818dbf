"""Random faults, each in the middle of eight answers. `--faults` and `--chaos-seed` make a longer or another run."""

import random
import signal
import time
from collections import Counter
from itertools import cycle

import pytest

from tests.support.cluster import DUMMY, Stream, await_state, layout, requests
from tests.support.processes import STATEFUL, wait_until

pytestmark = pytest.mark.slow

SLOW = [word for each in ("delay=0.001", "load_delay=0.1", "prefill_chunk=32") for word in ("--engine-option", each)]
SPLIT = [("local", 0, 1), ("a", 2, 3), ("b", 4, 5), ("c", 6, 7)]
HOSTS = {"a": "10.0.0.2", "b": "10.0.0.3", "c": "10.0.0.4"}
MEBIBYTES = {"a": 2, "b": 3, "c": 4}  # beside the head node's 2. The model takes 8, so it needs c, and a or b.
FAULTS = {"kill": 6, "kill two": 3, "kill all": 1, "stop": 3, "stutter and kill": 2, "freeze": 1, "cut": 1, "part": 1}
MOMENTS = ("decoding", "prefill", "loading")


class Chaos:
    def __init__(self, network, cluster, dice):
        self.network, self.dice, self.seen = network, dice, Counter()
        self.nodes = [
            cluster.node(name, *DUMMY, *SLOW, "--memory", f"{MEBIBYTES[name]}MiB", host=network.host(address))
            for name, address in HOSTS.items()
        ]
        own = ["--memory", "2MiB", "--split", "2,2,2,2"]
        self.head = cluster.head(self.nodes, *STATEFUL, *SLOW, *own, host=network.host("10.0.0.1"))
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
                await_state(self.head, first.name, "absent")
            case "cut":
                self.network.cut(HOSTS[first.name])
                self._cut = HOSTS[first.name]
                await_state(self.head, first.name, "absent")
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
            elif "does not fit" in (status["waiting_for"] or ""):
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
        head = self.head
        before, streams = head.cluster()["recoveries"], [Stream(head, body) for body in bodies]
        if moment == "prefill":
            wait_until(lambda: (status := head.cluster())["running"] + status["waiting"] == len(streams))
            self.seen["faults during prefill"] += not all(stream.pieces for stream in streams)
        else:
            wait_until(lambda: all(stream.pieces or stream.error for stream in streams))
            time.sleep(self.dice.uniform(0, 0.2))
        self.strike(fault)
        self.outlast(streams, kills_loader=moment == "loading")
        answers = [stream.result() for stream in streams]
        assert head.cluster()["recoveries"] > before
        self.heal()
        wait_until(lambda: layout(head) == SPLIT)
        return answers


@pytest.mark.timeout(4 * 3600)
def test_every_answer_outlives_random_faults(network, cluster, alone, request):
    dice, count = random.Random(request.config.getoption("chaos_seed")), request.config.getoption("faults")
    chaos, deck = Chaos(network, cluster, dice), []
    while len(deck) < count:
        deck += dice.sample(list(FAULTS), sum(FAULTS.values()), counts=FAULTS.values())
    for number, fault, moment in zip(range(count), deck, cycle(MOMENTS), strict=False):
        words = dice.randrange(60, 80) if moment == "prefill" else dice.randrange(10)
        bodies = requests(8, 120, prompt=f"{number} {{}} {'long ' * words}:")
        assert chaos.run(fault, moment, bodies) == alone(bodies), f"Fault {number}: {fault}, during {moment}"
    recoveries = chaos.head.cluster()["recoveries"]
    print(f"{dict(Counter(deck[:count]) | chaos.seen)}: {recoveries} recoveries, {8 * count} answers unchanged")
    assert all(chaos.seen[each] for each in ("needed nodes", "faults during prefill", "kills during loading"))
