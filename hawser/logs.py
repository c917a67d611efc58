"""Writes the log as one JSON object a line.

An exception's text can quote a row, so the log has its type and stack. Only Hawser's own errors and those of the
operating system keep their text.
"""

import logging
import traceback
from datetime import UTC, datetime

import orjson

from hawser.core.base.errors import HawserError


def describe_error(error: BaseException) -> str:
    """Returns a description of an error that is safe to show and to store, because it quotes no row."""
    if isinstance(error, BaseExceptionGroup):
        return describe_error(error.exceptions[0])
    return str(error) if isinstance(error, HawserError | OSError) and str(error) else type(error).__name__


class _JsonLines(logging.Formatter):
    """Formats a log record as one line of JSON."""

    def format(self, record: logging.LogRecord) -> str:
        entry: dict[str, object] = {
            "time": datetime.fromtimestamp(record.created, UTC),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
        }
        entry |= {name: getattr(record, name) for name in ("node", "stream") if hasattr(record, name)}
        if record.exc_info and (error := record.exc_info[1]):
            frames = traceback.extract_tb(error.__traceback__)
            entry |= {"error": describe_error(error), "stack": [f"{frame.filename}:{frame.lineno}" for frame in frames]}
        return orjson.dumps(entry).decode()


def log_as_json(level: str) -> None:
    """Sends the log to standard error. `level` applies to Hawser's loggers; libraries log only warnings and worse."""
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonLines())
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    for name in ("hawser", "activities", "api", "ship_agent", "uvicorn.error"):
        logging.getLogger(name).setLevel(level.upper())
    # aiokafka logs every retry of an outage, and asyncmy logs MySQL's warnings, which quote values.
    for library in ("aiokafka", "asyncmy"):
        logging.getLogger(library).setLevel(logging.CRITICAL)
