"""Standard input, when it comes beside a prompt. A script may hand down a pipe that nothing will ever write to."""

import logging
import os
import select
import stat
import sys

logger = logging.getLogger(__name__)

PATIENCE_S = 3


def has_input(patience: float) -> bool:
    """Whether standard input is a file, or a pipe that begins or ends within `patience` seconds."""
    descriptor = sys.stdin.fileno()
    mode = os.fstat(descriptor).st_mode
    if stat.S_ISREG(mode):
        return os.lseek(descriptor, 0, os.SEEK_CUR) == 0  # further on, it is the list that a shell's loop is reading
    if not (stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)):
        return False
    if sys.platform != "win32" and select.select([descriptor], [], [], max(patience, 0))[0]:
        return True
    logger.warning("The answer leaves out the pipe on standard input. Give --stdin to wait for it, or else --no-stdin.")
    return False
