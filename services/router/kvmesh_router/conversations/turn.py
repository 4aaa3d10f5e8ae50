"""One turn: wait for the earlier ones, fit the history into the context, generate, and store."""

from collections.abc import Sequence
from functools import partial

import msgspec

from kvmesh.prefix import Tokens
from kvmesh.tasks import race, uninterrupted
from kvmesh.v1 import conversations_pb2 as pb
from kvmesh.v1 import worker_pb2
from kvmesh_router import engine_request
from kvmesh_router.conversations import window
from kvmesh_router.conversations.history import Lease
from kvmesh_router.conversations.wire import ChatRequest, TurnReply
from kvmesh_router.dispatch import Emit
from kvmesh_router.gateway import Gateway
from kvmesh_router.task import ClientRequest

# A model that misses its end-of-turn token goes on to spell it out, or to open the next turn itself.
_STOPS = ("<|eot_id|>", "<|end_of_text|>", "<|start_header_id|>", "<|im_end|>", "<|im_start|>")


class Turn:
    def __init__(self, gateway: Gateway, lease: Lease, request: ChatRequest, tenant: bytes, context: int) -> None:
        """`context` is 0 for a model that has yet to be loaded."""
        self.reply = TurnReply(request.session_id)
        self._gateway = gateway
        self._lease = lease
        self._request = request
        self._tenant = tenant
        self._context = context
        self._result = pb.TurnResult()

    async def run(self, emit: Emit) -> None:
        """The lease has joined its queue, and `emit` feeds `reply`. Raises ApiError."""
        try:
            conversation = await self._lease.acquire()
            await race(self._answer(conversation, emit), self._lease.keep())
        finally:
            await uninterrupted(self._end())

    async def _end(self) -> None:
        """A reply that was cut short is kept as far as it came, since the user has read it."""
        if not (self._result.worker or self.reply.text):
            await self._lease.leave()
            return
        self._result.exchange.CopyFrom(pb.Exchange(user=self._request.message, assistant=self.reply.text))
        await self._lease.store(self._result)

    async def _answer(self, conversation: pb.Conversation, emit: Emit) -> None:
        request, result = self._request, self._result
        result.system = conversation.system if conversation.HasField("system") else request.system_prompt
        render = partial(self._render, result.system)
        context = self._context or await self._loaded_context()
        dropped, prompt = await window.fit(conversation.turns, render, context, request.max_new_tokens)
        completion = self._parse(
            worker_pb2.ENDPOINT_NATIVE_COMPLETION,
            prompt=prompt.ids(),
            stream=True,
            n_predict=request.max_new_tokens,
            temperature=request.temperature,
            top_k=request.top_k,
            top_p=request.top_p,
            min_p=0,
            stop=_STOPS,
            # Otherwise llama-server gives special tokens no text, so they would not match `stop`.
            preserved_tokens=_STOPS,
            # The last event would otherwise repeat the prompt.
            response_fields=["content", "tokens"],
        )
        task = next(completion.tasks)
        result.window, result.mark = conversation.window + dropped, task.transcript.turn if task.transcript else b""
        result.worker, self.reply.outcome = await self._gateway.generate(ClientRequest.of(task), emit)

    async def _loaded_context(self) -> int:
        props = msgspec.json.decode(await self._gateway.query("/props", self._request.model, b""))
        return int(props["default_generation_settings"]["n_ctx"])

    async def _render(self, system: str, turns: Sequence[pb.Exchange]) -> Tokens:
        said = [("system", system)] if system else []
        for turn in turns:
            said += [("user", turn.user), ("assistant", turn.assistant)]
        messages = [{"role": role, "content": text} for role, text in (*said, ("user", self._request.message))]
        chat = self._parse(
            worker_pb2.ENDPOINT_CHAT,
            messages=messages,
            parse_special=False,
            # Reasoning would use up a reply's 500 tokens.
            chat_template_kwargs={"enable_thinking": False},
        )
        return await self._gateway.render(chat)

    def _parse(self, endpoint: worker_pb2.Endpoint.ValueType, **fields: object) -> ClientRequest:
        model = {"model": self._request.model} if self._request.model else {}
        return engine_request.parse(msgspec.json.encode(fields | model), endpoint, self._tenant)
