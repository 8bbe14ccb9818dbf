"""`python -m tests.support.watched_server FILE BYTES ...`: the command, with a cap on memory and its event loop timed.

Once the model is loaded, the process may map only BYTES more. FILE holds two float64s, which a test may reset: the most
CPU seconds that the loop's thread has taken between two heartbeats, and the most that the whole process has. The second
includes threads that hold the GIL, and so it is capped by the time on the clock.
"""

import asyncio
import resource
import sys
import time

import numpy as np
import psutil

from infercore.cli.main import main
from infercore.server import serving


def clocks():
    return time.thread_time(), time.process_time(), time.perf_counter()


def beat(worst, before):
    now = clocks()
    own, process, wall = (later - earlier for earlier, later in zip(before, now, strict=True))
    worst[0], worst[1] = max(worst[0], own), max(worst[1], min(process, wall))
    asyncio.get_running_loop().call_later(0.002, beat, worst, now)


async def start(llm, usual=serving._start):
    await usual(llm)
    cap = psutil.Process().memory_info().data + int(room)
    resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
    beat(np.memmap(path, np.float64, "r+").data, clocks())


if __name__ == "__main__":
    path, room = sys.argv.pop(1), sys.argv.pop(1)
    serving._start = start
    main()
