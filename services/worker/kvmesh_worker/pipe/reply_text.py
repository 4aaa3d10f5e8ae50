"""A reply's bytes as text that is safe to send: whole characters, and nothing of a stop string."""

import codecs
from collections.abc import Sequence


class ReplyText:
    def __init__(self, stops: Sequence[str]) -> None:
        # The stop string that has ended it.
        self.stopped_by = ""
        self._stops = stops
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._withheld = ""

    def add(self, piece: bytes) -> str:
        """Returns the text that has become certain."""
        text = self._withheld + self._decoder.decode(piece)
        if found := [(text.find(stop), stop) for stop in self._stops if stop in text]:
            end, self.stopped_by = min(found)
            self._withheld = ""
            return text[:end]
        end = min((self._unfinished(text, stop) for stop in self._stops), default=len(text))
        self._withheld = text[end:]
        return text[:end]

    @staticmethod
    def _unfinished(text: str, stop: str) -> int:
        """Where the text ends with the beginning of a stop string."""
        starts = range(max(0, len(text) - len(stop) + 1), len(text))
        return next((start for start in starts if stop.startswith(text[start:])), len(text))

    def rest(self) -> str:
        """What only looked like the beginning of a stop string. A character that was cut off is left out."""
        return self._withheld
