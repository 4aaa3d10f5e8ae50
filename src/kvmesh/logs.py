"""Structured logs on stderr, and the request id that follows a request through all three services."""

import logging
import sys
from contextlib import suppress

import structlog

from kvmesh import traces

REQUEST_ID_HEADER = "x-request-id"


def configure_logs(service: str, level: str) -> None:
    """A terminal gets lines for people; anything else gets JSON. Also starts the export of traces, if asked."""
    renderers: list[structlog.typing.Processor]
    if sys.stderr.isatty():
        # Rich tracebacks would print local variables, and with them prompts.
        renderers = [
            structlog.dev.ConsoleRenderer(exception_formatter=structlog.dev.plain_traceback, repr_native_str=True)
        ]
    else:
        renderers = [structlog.processors.format_exc_info, structlog.processors.JSONRenderer()]
    structlog.configure(
        processors=[
            structlog.contextvars.merge_contextvars,
            lambda _logger, _method, event: {**event, "service": service},
            lambda _logger, _method, event: {**event, "trace_id": trace} if (trace := traces.trace_id()) else event,
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso"),
            *renderers,
        ],
        wrapper_class=structlog.make_filtering_bound_logger(logging.getLevelNamesMapping()[level.upper()]),
        logger_factory=lambda *_: _Stderr(),
        cache_logger_on_first_use=True,
    )
    try:
        traces.configure_export(service)
    except ImportError:
        structlog.get_logger().warning("OTEL_* variables ask for traces, which need kvmesh's extra `otel`")


class _Stderr(structlog.WriteLogger):
    def __init__(self) -> None:
        super().__init__(sys.stderr)

    def msg(self, message: str) -> None:
        # A log on a full disk or a closed pipe must not fail the request that writes to it.
        with suppress(OSError):
            super().msg(message)

    debug = info = warning = error = critical = exception = msg


def bind_request_id(request_id: str) -> None:
    structlog.contextvars.bind_contextvars(request_id=request_id)


def current_request_id() -> str:
    return str(structlog.contextvars.get_contextvars().get("request_id", ""))
