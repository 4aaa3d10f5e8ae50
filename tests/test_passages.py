"""Tokenizing only a prompt's new messages gives the tokens that the engine gives for the whole."""

import asyncio

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.conversations import system, user
from kvmesh_worker.llama.api import Api
from kvmesh_worker.llama.passages import Passages
from kvmesh_worker.llama.transport import Transport

PIECES = ["<|im_start|>", "<|im_end|>", "<|endoftext|>", "<|im_", "start|>", " ", "\n", "the", " river", "é😀"]


class Counting(Api):
    def __init__(self, url):
        super().__init__(Transport())
        self.url, self.sent = url, 0

    def _request(self, path, body):
        request = self._build(self.url + path, body)
        self.sent += len(request.content) if path == "/tokenize" else 0
        return request


@pytest.fixture
async def api(bare):
    yield (api := Counting(bare.url))
    await api.close()


@settings(max_examples=15)
@given(st.lists(st.lists(st.sampled_from(PIECES), max_size=8).map("".join), min_size=5, max_size=10))
def test_texts_that_share_passages_get_the_engines_tokens(bare, texts):
    async def check():
        api, passages = Counting(bare.url), Passages()
        for text in (*texts, "".join(texts), *texts):
            assert await passages.tokenize(api, text, b"") == await api.tokenize(text)
        await api.close()

    asyncio.run(check())


async def test_a_message_is_tokenized_once_for_each_tenant_until_a_purge(api, bare):
    passages, opening = Passages(), system(1, 1000)

    async def sends_it(question, scope):
        messages, api.sent = [opening, user(question)], 0
        tokens = await passages.tokenize(api, await api.apply_template({"messages": messages}), scope)
        assert tokens.ids() == bare.tokens(messages)
        return api.sent > len(opening["content"])

    assert [await sends_it(number, scope) for number, scope in enumerate([b"a", b"a", b"b"])] == [True, False, True]
    passages.forget()
    assert await sends_it(3, b"a")
