"""The memory that a router gives to the bodies of all the requests in progress."""

from kvmesh.errors import Unavailable

_ROOM_BYTES = 256 << 20
# Small bodies have as much again, so that a few large ones cannot shut everyone out.
_SMALL_BYTES = 4 << 20


class Room:
    def __init__(self) -> None:
        self.used = 0


class Share:
    """One request's part of the room, until the `with` block ends."""

    def __init__(self, room: Room) -> None:
        self._room = room
        self.size = 0

    def __enter__(self) -> Share:
        return self

    def __exit__(self, *_: object) -> None:
        self._room.used -= self.size
        self.size = 0

    def grow(self, more: int) -> None:
        if self._room.used + more > _ROOM_BYTES * (2 if self.size + more <= _SMALL_BYTES else 1):
            raise Unavailable(f"the bodies of the requests in progress fill this router's {_ROOM_BYTES >> 20} MiB")
        self._room.used += more
        self.size += more
