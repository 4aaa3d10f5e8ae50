"""Learns how a chat template ends a prompt, by having it render a sample."""

from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress

from kvmesh.errors import ApiError
from kvmesh.prefix import Tokens

# From the fields of a chat request to its prompt. Raises ApiError if the template refuses them.
Render = Callable[[Mapping[str, object]], Awaitable[Tokens]]

SAMPLE_CHAT = [
    {"role": "user", "content": "Hello"},
    {"role": "assistant", "content": "Welcome."},
    {"role": "user", "content": "Thank you"},
]


async def _beyond(render: Render, chat: Mapping[str, object], other: Mapping[str, object]) -> int:
    """The tokens of one chat's prompt after the last that it has in common with the other's."""
    first, second = await render(chat), await render(other)
    return len(first) - first.shared_with(second)


async def dropped_tokens(render: Render, **fields: object) -> int:
    """The tokens at the end of a prompt that the next turn leaves out, such as the opening of the reply's reasoning."""
    counts = []
    for thinking in (True, False):
        chat = {**fields, "chat_template_kwargs": {"enable_thinking": thinking}, "messages": SAMPLE_CHAT}
        counts.append(await _beyond(render, {**chat, "messages": SAMPLE_CHAT[:1]}, chat))
    return max(counts)


async def header_tokens(render: Render, *, rewinds: bool) -> int:
    """The tokens that ask for a reply. If the state cannot be cut, they include all that the next turn leaves out."""
    count = 0
    asking, plain = ({"messages": SAMPLE_CHAT[:1], "add_generation_prompt": ask} for ask in (True, False))
    with suppress(ApiError):
        count = await _beyond(render, asking, plain)
    with suppress(ApiError):
        count = count if rewinds else max(count, await dropped_tokens(render))
    return count
