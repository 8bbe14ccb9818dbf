"""How a command's log is written."""

import json
import logging
import os
from datetime import datetime, timezone

from infercore.cli.terminal import printable


class Text(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


class Json(logging.Formatter):
    """An object on each line. A record's `fields` join the usual four."""

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, timezone.utc).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            entry["traceback"] = self.formatException(record.exc_info)
        return json.dumps(entry, default=str)


def write_as(formatter: logging.Formatter) -> None:
    logging.basicConfig()
    for handler in logging.getLogger().handlers:
        handler.setFormatter(formatter)
    if isinstance(formatter, Json):  # nothing else may write lines between them
        logging.captureWarnings(True)
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")


def is_json() -> bool:
    return any(isinstance(handler.formatter, Json) for handler in logging.getLogger().handlers)
