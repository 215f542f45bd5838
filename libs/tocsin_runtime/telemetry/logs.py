"""Structured logging to standard error, one record per line."""

import logging
import sys
import traceback
from contextvars import ContextVar
from typing import Any

import structlog
from structlog.typing import EventDict, Processor

from tocsin_runtime.errors import format_error, is_expected_error
from tocsin_runtime.settings import Settings

current_trace: ContextVar[str | None] = ContextVar("current_trace", default=None)
"""The traceparent of the request, record or provider call that the current task is processing."""


def _add_trace_ids(_: Any, __: str, record: EventDict) -> EventDict:
    if parent := record.pop("traceparent", None) or current_trace.get():
        record["trace_id"], record["span_id"] = parent[3:35], parent[36:52]
    return record


def _redact_exception(_: Any, __: str, record: EventDict) -> EventDict:
    # Keep only the first line, because asyncio appends lines that contain the exception's message.
    record["event"] = str(record.get("event")).partition("\n")[0]
    info = record.pop("exc_info", None)
    error = sys.exc_info()[1] if info is True else info[1] if isinstance(info, tuple) else info
    if error:
        record["error"] = format_error(error) if is_expected_error(error) else type(error).__name__
        record["exception"] = "".join(traceback.format_tb(error.__traceback__))
    return record


def configure_logs(settings: Settings) -> None:
    processors: list[Processor] = [
        structlog.contextvars.merge_contextvars,
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(fmt="iso"),
        _add_trace_ids,
        _redact_exception,
        structlog.processors.JSONRenderer()
        if settings.log_format == "json"
        else structlog.dev.ConsoleRenderer(colors=sys.stderr.isatty()),
    ]
    structlog.configure(
        processors=processors,
        wrapper_class=structlog.make_filtering_bound_logger(settings.log_level),
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
    )
    handler = logging.StreamHandler()
    handler.setFormatter(
        structlog.stdlib.ProcessorFormatter(
            processors=[structlog.stdlib.ProcessorFormatter.remove_processors_meta, *processors]
        )
    )
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    # Drop aiokafka records without an exception. They report retries, ten a second while a broker is down.
    handler.addFilter(lambda record: not record.name.startswith("aiokafka") or bool(record.exc_info))
