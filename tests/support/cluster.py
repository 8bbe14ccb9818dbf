"""Real nodes and heads, and answers that a test can interrupt."""

import json
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

from tests.support.processes import STATEFUL, running, serving, wait_until

DUMMY = ["--engine", "dummy"]
WIDE = [*DUMMY, "--model", "dummy-wide"]
"""It writes what the stateful dummy does, and a group can share its layers."""


class Node:
    """It keeps its name and its port when it is started again."""

    def __init__(self, name, arguments, env, host):
        self.name, self._arguments, self._env, self._host = name, arguments, env, host
        self._stack, self._address = ExitStack(), None
        self.start()

    @property
    def address(self):
        self._address = self._address or self.logged(r"is listening on ([^,\n]+)[,\n]")[1]
        return self._address

    def start(self):
        listen = [] if self._host else ["--listen", self._address or "127.0.0.1:0"]
        command = running("node", "--name", self.name, *listen, *self._arguments, env=self._env, host=self._host)
        started = self._stack.enter_context(command)
        self.process, self.log, self.logged = started.process, started.log, started.logged

    def kill(self):
        self._stack.close()

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)


class Cluster(ExitStack):
    def node(self, name, *arguments, env=None, host=None):
        node = Node(name, arguments or DUMMY, env, host)
        self.callback(node.kill)
        return node

    def head(self, nodes, *arguments, **options):
        return self.enter_context(serving(*peers(nodes), *arguments, **options))

    def dummies(self, split, *arguments, delay=0.001):
        """A head that serves the stateful dummy, and a node for each further count in `split`."""
        slow = ["--engine-option", f"delay={delay}"]
        nodes = [self.node(name, *DUMMY, *slow) for name in "abcdefgh"[: split.count(",")]]
        return self.head(nodes, *STATEFUL, *slow, "--split", split, *arguments), nodes


def peers(nodes):
    return [argument for node in nodes for argument in ("--peer", node.address)]


def layout(server):
    return [(stage["node"], stage["start_layer"], stage["end_layer"]) for stage in server.cluster()["stages"]]


def groups(server):
    """The names of each stage's members."""
    return [[each["node"] for each in stage.get("group", [stage])] for stage in server.cluster()["stages"]]


def node_status(server, name):
    return next((node for node in server.cluster()["nodes"] if node["name"] == name), {"state": "unknown"})


def await_state(server, name, *states):
    return wait_until(lambda: (node := node_status(server, name))["state"] in states and node)


def requests(count, tokens, prompt="Story {}:"):
    """Greedy and seeded ones in turn."""
    return [
        {"prompt": prompt.format(i), "max_tokens": tokens, "ignore_eos": True, "temperature": i % 2, "seed": i}
        for i in range(count)
    ]


def complete(server, body):
    response = server.http.post("/v1/completions", json=body)
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]["text"]


def complete_all(server, bodies):
    with ThreadPoolExecutor(len(bodies)) as pool:
        return list(pool.map(lambda body: complete(server, body), bodies))


class Stream:
    """What has arrived of one streamed answer."""

    def __init__(self, server, body):
        self.pieces, self.comments, self.error, self.is_whole = [], 0, None, False
        self.thread = threading.Thread(target=self._read, args=(server, body), daemon=True)
        self.thread.start()

    def result(self):
        self.thread.join()
        assert (self.error, self.is_whole) == (None, True)
        return "".join(self.pieces)

    def _read(self, server, body):
        try:
            with server.http.stream("POST", "/v1/completions", json=body | {"stream": True}) as response:
                for line in response.raise_for_status().iter_lines():
                    self._take(line)
        except Exception as error:
            self.error = repr(error)

    def _take(self, line):
        self.comments += line.startswith(":")
        self.is_whole |= line == "data: [DONE]"
        if line.startswith("data: {"):
            event = json.loads(line.removeprefix("data: "))
            if "error" in event:
                self.error = event["error"]["message"]
            else:
                self.pieces.append(event["choices"][0]["text"])


@contextmanager
def streamed_through(server, bodies, expected):
    """Run the block in the middle of every answer. Each must then end as `expected`."""
    streams = [Stream(server, body) for body in bodies]
    wait_until(lambda: all(len(stream.pieces) > 1 or stream.error for stream in streams))
    assert not any(stream.is_whole for stream in streams)
    yield streams
    assert [stream.result() for stream in streams] == expected


@contextmanager
def interrupted(server, bodies, expected):
    """The same, after a recovery."""
    before = server.cluster()["recoveries"]
    with streamed_through(server, bodies, expected) as streams:
        yield streams
    assert server.cluster()["recoveries"] > before
