"""Carries a request's W3C `traceparent` through the services, and exports spans if OTEL_* variables ask for it."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from opentelemetry.trace import Tracer

HEADER = "traceparent"

# Later versions may add fields, which are not passed on.
_TRACEPARENT = re.compile(r"(?!ff)[0-9a-f]{2}(-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2})(-.*)?")

# Adds attributes to a span.
Describe = Callable[[Mapping[str, str | float]], None]

_parent: ContextVar[str] = ContextVar(HEADER, default="")
_tracer: Tracer | None = None
_NO_SPAN: AbstractContextManager[Describe] = nullcontext(lambda _: None)


def adopt(traceparent: str) -> None:
    """Makes this task a part of that trace, or of none if the header is malformed."""
    match = _TRACEPARENT.fullmatch(traceparent)
    _parent.set(f"00{match[1]}" if match else "")


def traceparent() -> str:
    return _parent.get()


def trace_id() -> str:
    return _parent.get()[3:35]


def exporting() -> bool:
    return _tracer is not None


def configure_export(service: str) -> None:
    """Raises ImportError if export is asked for without the extra `otel`."""
    global _tracer
    variable = os.environ.get
    exporter = variable("OTEL_TRACES_EXPORTER", "").lower()
    asked = variable("OTEL_EXPORTER_OTLP_ENDPOINT") or variable("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")
    if not ("otlp" in exporter if exporter else asked) or variable("OTEL_SDK_DISABLED", "").lower() == "true":
        return
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.resources import SERVICE_NAME, Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    # The services of `up` share one environment, so the name that it gives is only the beginning of theirs.
    name = f"{variable('OTEL_SERVICE_NAME') or 'kvmesh'}-{service}"
    provider = TracerProvider(resource=Resource.create({SERVICE_NAME: name}))
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    _tracer = provider.get_tracer("kvmesh")


def span(name: str, *, server: bool = False) -> AbstractContextManager[Describe]:
    """A child of the current span. Calls that are made inside it are its children in turn."""
    return _exported(_tracer, name, server) if _tracer else _NO_SPAN


@contextmanager
def _exported(tracer: Tracer, name: str, server: bool) -> Iterator[Describe]:
    from opentelemetry.trace import SpanKind, StatusCode
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    parent = TraceContextTextMapPropagator().extract({HEADER: _parent.get()})
    started = tracer.start_span(name, parent, SpanKind.SERVER if server else SpanKind.INTERNAL)
    ids = started.get_span_context()
    token = _parent.set(f"00-{ids.trace_id:032x}-{ids.span_id:016x}-{ids.trace_flags:02x}")
    try:
        yield started.set_attributes
    except Exception as error:
        # Its message may quote a prompt.
        started.set_status(StatusCode.ERROR, type(error).__name__)
        raise
    finally:
        _parent.reset(token)
        started.end()
