"""Several engines of one process capture CUDA graphs. A stand-in for `torch.cuda` notes what they ask of it."""

import threading
from contextlib import contextmanager, nullcontext
from itertools import cycle
from unittest.mock import Mock

import pytest
import torch

from infercore_torch import devices
from infercore_torch.paged.graphs import Recorder

CUDA = torch.device("cuda", 0)


@pytest.fixture
def calls(monkeypatch):
    """Each capture's stream and its end, and each call that would break a capture."""
    calls, streams, rand = [], cycle([Mock() for _ in range(32)]), torch.rand

    @contextmanager
    def graph(graph, pool, stream, **_):
        calls.append(stream)
        yield
        calls.append("captured")

    stand_ins = {"graph": graph, "CUDAGraph": Mock, "Stream": lambda _: next(streams), "stream": nullcontext}
    stand_ins |= {"graph_pool_handle": Mock(), "current_stream": Mock(), "mem_get_info": lambda _: (1, 1)}
    stand_ins |= dict.fromkeys(("synchronize", "empty_cache"), lambda *_: calls.append("broken"))
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr(torch, "rand", lambda size, device: calls.append("broken") or rand(size))
    return calls


@pytest.mark.parametrize(
    "other_work",
    [
        lambda: devices.synchronize(CUDA),
        lambda: devices.return_unused_memory(CUDA),
        lambda: devices.free_memory(CUDA, 0),
        lambda: devices.copy_bandwidth(CUDA, 64),
        lambda: Recorder(CUDA).record(list),
    ],
    ids=["synchronize", "unload", "survey", "probe", "capture"],
)
def test_what_would_break_a_capture_waits_for_its_end(calls, other_work):
    other = threading.Thread(target=other_work)

    def step():
        if calls:
            other.start()
            other.join(0.1)

    Recorder(CUDA).record(step)
    other.join()
    assert calls[1] == "captured"
    assert calls[2:]


def test_a_model_that_stays_loaded_shares_its_stream_with_none_that_come_and_go(calls):
    staying = Recorder(CUDA).record(list)
    for _ in range(70):
        Recorder(CUDA).record(list)
    assert calls.count(calls[0]) == 1
    assert staying() == []
