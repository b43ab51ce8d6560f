"""Log lines for people, or as JSON for machines."""

import logging
from enum import StrEnum

from pythonjsonlogger.json import JsonFormatter


class LogFormat(StrEnum):
    TEXT = "text"
    JSON = "json"


class LogLevel(StrEnum):
    DEBUG = "debug"
    INFO = "info"
    WARNING = "warning"
    ERROR = "error"


def configure(log_format: LogFormat, level: LogLevel) -> None:
    handler = logging.StreamHandler()
    if log_format is LogFormat.JSON:
        names = {"levelname": "level", "name": "logger"}
        handler.setFormatter(
            JsonFormatter("{levelname}{name}{message}", style="{", rename_fields=names, timestamp=True)
        )
    else:
        handler.setFormatter(
            logging.Formatter("{asctime} {levelname:<7} {message}", "%Y-%m-%d %H:%M:%S", "{")
        )
    logging.basicConfig(level=level.upper(), handlers=[handler])
    logging.raiseExceptions = False  # A log on a full disk must not flood the node with tracebacks.
