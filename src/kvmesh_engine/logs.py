"""Logs that stay off the stdout of a program which only imports the Python API."""

import logging
from typing import cast

import structlog
from structlog.processors import LogfmtRenderer
from structlog.typing import FilteringBoundLogger


def logger() -> FilteringBoundLogger:
    """Structlog's, if the program has set it up as kvmesh's commands do; otherwise the standard library's."""
    if structlog.is_configured():
        return cast(FilteringBoundLogger, structlog.get_logger())
    plain = structlog.wrap_logger(logging.getLogger("kvmesh_engine"), [LogfmtRenderer(key_order=["event"])])
    return cast(FilteringBoundLogger, plain)
