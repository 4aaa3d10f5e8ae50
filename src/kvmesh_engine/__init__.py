"""An engine for the line protocol that streams the layers of models which do not fit, and the same as a Python API."""

from kvmesh_engine.config import StreamConfig

# The engine starts sooner without the parts of transformers that the API needs.
lazy from kvmesh_engine.streamer import Streamer

__all__ = ["StreamConfig", "Streamer"]
