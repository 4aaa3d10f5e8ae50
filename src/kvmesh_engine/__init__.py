"""An engine for the line protocol that streams the layers of models which do not fit, and the same as a Python API."""

from typing import TYPE_CHECKING

from kvmesh_engine.config import StreamConfig

if TYPE_CHECKING:
    from kvmesh_engine.streamer import Streamer

__all__ = ["StreamConfig", "Streamer"]


def __getattr__(name: str) -> object:
    # The engine starts sooner without the parts of transformers that the API needs.
    if name != "Streamer":
        raise AttributeError(name)
    from kvmesh_engine.streamer import Streamer

    return Streamer
