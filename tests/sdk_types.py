"""Checks raw replies against the official SDKs' types, which the SDKs themselves do not enforce."""

import json

from anthropic.types import RawMessageStreamEvent
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

_EVENTS = {"/v1/messages": TypeAdapter(RawMessageStreamEvent), "/v1/responses": TypeAdapter(ResponseStreamEvent)}


def checked_events(path, stream):
    """The events of a whole stream, without pings."""
    found = []
    for event in filter(None, stream.split("\n\n")):
        name, data = event.split("\n")
        fields = json.loads(data.removeprefix("data: "))
        assert name == f"event: {fields['type']}"
        if fields["type"] != "ping":
            found.append(_EVENTS[path].validate_python(fields))
    return found
