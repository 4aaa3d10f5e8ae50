"""Which of a conversation's turns the model sees."""

from collections.abc import Awaitable, Callable, Sequence
from itertools import accumulate

from kvmesh.errors import BadRequest
from kvmesh.prefix import Tokens
from kvmesh.v1.conversations_pb2 import Exchange
from kvmesh_router.conversations.wire import INVALID

# About what a template adds to a turn, so that empty turns have a size too.
_FRAME_CHARACTERS = 40


def older_half(turns: Sequence[Exchange]) -> int:
    """How many turns to drop. Each drop means computing the rest again, so it is large; the newest turn goes last."""
    sizes = list(accumulate(len(turn.user) + len(turn.assistant) + _FRAME_CHARACTERS for turn in turns))
    count = next(number for number, size in enumerate(sizes, 1) if 2 * size >= sizes[-1])
    return max(1, min(count, len(turns) - 1))


async def fit(
    turns: Sequence[Exchange], render: Callable[[Sequence[Exchange]], Awaitable[Tokens]], context: int, reserved: int
) -> tuple[int, Tokens]:
    """How many of the oldest `turns` must go to leave `reserved` tokens for the reply, and the prompt without them."""
    dropped, room = 0, context - reserved
    prompt = await render(turns)
    if len(prompt) > room and (least := len(await render([]) if turns else prompt)) > room:
        raise BadRequest(
            f"the message and the system prompt take {least} tokens, which with max_new_tokens {reserved} is more "
            f"than the context of {context}: shorten them, or lower max_new_tokens",
            param="message",
            status=INVALID,
        )
    while len(prompt) > room and dropped < len(turns):
        dropped += older_half(turns[dropped:])
        prompt = await render(turns[dropped:])
    return dropped, prompt
