"""The renderer's process. For each line of JSON with a text, it writes one with that text's tree."""

import faulthandler
import json
import signal
import sys

from infercore.markdown.parser import Parser
from infercore.markdown.tree import render


def main(patience_s: float) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the server, whose end closes the pipe
    parser = Parser()
    for line in sys.stdin:
        faulthandler.dump_traceback_later(patience_s, exit=True)  # nothing else can stop a regular expression
        print(json.dumps(render(parser, json.loads(line)), separators=(",", ":")), flush=True)
        faulthandler.cancel_dump_traceback_later()


if __name__ == "__main__":
    main(float(sys.argv[1]))
