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


def configure(log_format: LogFormat, level: LogLevel, member: str = "") -> None:
    """`member` is named in each line, where several share one log."""
    handler = logging.StreamHandler()
    if log_format is LogFormat.JSON:
        names = {"levelname": "level", "name": "logger"}
        fields = {"node": member} if member else {}
        handler.setFormatter(
            JsonFormatter(
                "{levelname}{name}{message}",
                style="{",
                rename_fields=names,
                static_fields=fields,
                timestamp=True,
            )
        )
    else:
        line, fields = "{asctime} {levelname:<7} {node}{message}", {"node": member and f"{member} | "}
        handler.setFormatter(logging.Formatter(line, "%Y-%m-%d %H:%M:%S", "{", defaults=fields))
    logging.basicConfig(level=level.upper(), handlers=[handler], force=True)
    logging.raiseExceptions = False  # A log on a full disk must not flood the node with tracebacks.
