"""Log lines: text on a terminal, and one JSON object each anywhere else."""

import json
import logging
import os
import sys
from datetime import UTC, datetime

from toolway.errors import UserError
from toolway.telemetry import traces

LOG_LEVELS = ("debug", "info", "warning", "error")


class _Json(logging.Formatter):
    def __init__(self, process: str) -> None:
        super().__init__()
        self._process = process

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "process": self._process,
            "logger": record.name,
            "message": record.getMessage(),
        }
        if parent := traces.current.get():
            _, line["trace_id"], line["span_id"], _ = parent.split("-")
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line)


def set_up_logging(process: str, level: str) -> None:
    if level.lower() not in LOG_LEVELS:
        raise UserError(f"--log-level takes {', '.join(LOG_LEVELS)}; not {level!r}.")
    form = os.environ.get("TOOLWAY_LOG_FORMAT") or ("text" if sys.stderr.isatty() else "json")
    if form not in ("text", "json"):
        raise UserError(f"TOOLWAY_LOG_FORMAT takes text or json; not {form!r}.")
    handler = logging.StreamHandler()
    # Another process of the gateway may be drawing a spinner on this line.
    clear = "\r\x1b[K" if sys.stderr.isatty() else ""
    text = logging.Formatter(f"{clear}%(asctime)s {process} %(levelname)s %(message)s")
    handler.setFormatter(text if form == "text" else _Json(process))
    logging.basicConfig(level=level.upper(), handlers=[handler])
    # These log whole URLs, which may hold credentials.
    for library in ("httpx", "httpcore", "httpx2", "httpcore2"):
        logging.getLogger(library).setLevel(logging.WARNING)
