"""Random faults, each in the middle of eight answers. `--faults` and `--chaos-seed` make a longer or another run."""

import random
import signal
import time
from collections import Counter

import pytest

from tests.support.cluster import DUMMY, await_state, interrupted, layout, requests
from tests.support.processes import STATEFUL, wait_until

pytestmark = pytest.mark.slow

SLOW = ["--engine-option", "delay=0.001", "--engine-option", "prefill_chunk=32"]
SPLIT = [("local", 0, 1), ("a", 2, 3), ("b", 4, 5), ("c", 6, 7)]
FAULTS = {"kill": 6, "kill two": 3, "kill all": 1, "stop": 3, "stutter and kill": 2, "freeze": 1, "cut": 1, "part": 1}


@pytest.mark.timeout(3600)
def test_every_answer_outlives_random_faults(network, cluster, alone, request):
    dice = random.Random(request.config.getoption("chaos_seed"))
    hosts = {name: f"10.0.0.{number}" for number, name in enumerate("abc", 2)}
    nodes = [cluster.node(name, *DUMMY, *SLOW, host=network.host(address)) for name, address in hosts.items()]
    head = cluster.head(nodes, *STATEFUL, *SLOW, "--split", "2,2,2,2", host=network.host("10.0.0.1"))
    deck = []
    while len(deck) < (count := request.config.getoption("faults")):
        deck += dice.sample(list(FAULTS), sum(FAULTS.values()), counts=FAULTS.values())
    for number, fault in enumerate(deck[:count]):
        bodies = requests(8, 150, prompt=f"{number} {'long ' * dice.randrange(40)}{{}}:")
        first, second, third = dice.sample(nodes, 3)
        neighbours = hosts["b"], hosts[dice.choice("ac")]
        with interrupted(head, bodies, alone(bodies)):
            time.sleep(dice.uniform(0, 0.3))
            match fault:
                case "stop":
                    first.process.send_signal(dice.choice([signal.SIGINT, signal.SIGTERM]))
                case "freeze":
                    first.freeze()
                case "cut":
                    network.cut(hosts[first.name])
                case "part":
                    network.isolate(*neighbours)
                case "stutter and kill":  # the second is frozen while the head recovers, too briefly to be dropped
                    second.freeze()
                    first.kill()
                    time.sleep(dice.uniform(0, 1))
                    second.thaw()
                case _:
                    for node in (first, second, third)[: {"kill": 1, "kill two": 2, "kill all": 3}[fault]]:
                        node.kill()
                        time.sleep(dice.uniform(0, 0.05))
        if fault == "stop":
            assert first.process.wait() == 0
        if fault != "part":
            await_state(head, first.name, "absent")
        network.mend(hosts[first.name])
        network.isolate(*neighbours, on=False)
        for node in nodes:
            node.thaw()
            if node.process.poll() is not None:
                node.kill()
                node.start()
        wait_until(lambda: layout(head) == SPLIT)
    print(f"{dict(Counter(deck[:count]))}: {head.cluster()['recoveries']} recoveries, {8 * count} answers unchanged")
