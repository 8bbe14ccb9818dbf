"""A program that compiles the grammar on its input, and prints what is wrong with it.

A schema can overflow llguidance's stack, or take minutes and gigabytes. Here that ends only this process.
"""

import sys
import threading
from contextlib import suppress

import llguidance

_PROCESSOR_S = 2
_MEMORY_BYTES = 2**30
_STACK_BYTES = 2**20  # less than the server's threads have


def main() -> None:
    if sys.platform != "win32":
        import resource

        limits = {resource.RLIMIT_CPU: _PROCESSOR_S, resource.RLIMIT_DATA: _MEMORY_BYTES, resource.RLIMIT_CORE: 0}
        for kind, limit in limits.items():
            with suppress(ValueError, OSError):  # it is lower already
                resource.setrlimit(kind, (limit, limit))
    lark, faults = sys.stdin.buffer.read().decode(), []
    threading.stack_size(_STACK_BYTES)
    thread = threading.Thread(target=lambda: faults.append(llguidance.LLMatcher.validate_grammar(lark)))
    thread.start()
    thread.join()
    sys.stdout.buffer.write(faults[0].encode())


if __name__ == "__main__":
    main()
