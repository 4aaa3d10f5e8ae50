"""What the HTTP routes and the gRPC services both call to reach a worker."""

import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import NamedTuple

import grpc
import structlog

from kvmesh.errors import ApiError, BadGateway, EngineRefusal
from kvmesh.prefix import Tokens
from kvmesh.v1 import worker_pb2 as pb
from kvmesh_router.choices import Choices
from kvmesh_router.dispatch import MOST_FAILURES, Dispatch, Emit
from kvmesh_router.fleet import Fleet, Link
from kvmesh_router.records.visit import Visit
from kvmesh_router.task import ClientRequest, Task

log = structlog.get_logger()


class Served(NamedTuple):
    worker: str
    outcome: pb.Outcome


async def _in_a_form_that_renders[T](
    request: ClientRequest,
    attempt: Callable[[ClientRequest], Awaitable[T]],
    too_late: Callable[[], bool] = lambda: False,
) -> T:
    try:
        return await attempt(request)
    except EngineRefusal as error:
        # Each template words its refusal differently, and engine builds differ in its status.
        if not request.plainer or error.status not in (400, 500) or error.overflow or too_late():
            raise
        return await attempt(request.plainer())


class Gateway:
    """Every method raises ApiError."""

    def __init__(self, fleet: Fleet, queue_seconds: float) -> None:
        self._fleet = fleet
        self._queue_seconds = queue_seconds

    async def generate(self, request: ClientRequest, emit: Emit) -> Served:
        """`emit` gets a stream's events as they come, or the whole reply once it is complete."""
        answering = False

        async def attempt(request: ClientRequest) -> Served:
            choices, visit = Choices(request.choices), Visit.begin_attempt()

            async def relay(data: bytes) -> None:
                nonlocal answering
                if joined := choices.relay(data):
                    answering = True
                    await emit(joined)

            for task in request.tasks:
                choices.begin(task)
                served = await self._run(task, relay, visit)
            return served

        return await _in_a_form_that_renders(request, attempt, lambda: answering)

    async def warm(self, request: ClientRequest) -> pb.Outcome:
        async def discard(_data: bytes) -> None:
            """A warming request has no reply."""

        async def attempt(request: ClientRequest) -> pb.Outcome:
            task = replace(next(request.tasks), warm=True, transcript=None)
            return (await self._run(task, discard, Visit.begin_attempt())).outcome

        return await _in_a_form_that_renders(request, attempt)

    async def render(self, request: ClientRequest) -> Tokens:
        async def attempt(request: ClientRequest) -> Tokens:
            task = next(request.tasks)
            message, metadata = task.render_request(), self._fleet.metadata()
            response = await self._ask(task.model, lambda link: link.stub.Render(message, metadata=metadata))
            return Tokens(response.rendering.tokens)

        return await _in_a_form_that_renders(request, attempt)

    async def query(self, path: str, model: str | None, body: bytes) -> bytes:
        request, metadata = pb.QueryRequest(path=path, body=body), self._fleet.metadata()
        return (await self._ask(model, lambda link: link.stub.Query(request, metadata=metadata))).body

    async def _run(self, task: Task, emit: Emit, visit: Visit) -> Served:
        progress = visit.begin_task(first_of_prompt=task.first_of_prompt)
        try:
            with visit.noting_failure():
                worker, outcome = await Dispatch(self._fleet, task, emit, self._queue_seconds, progress).run()
        except ApiError as error:
            log.info("failed", status=error.status)
            raise
        log.info(
            "answered",
            worker=worker,
            source=outcome.source,
            prompt_tokens=outcome.prompt_tokens,
            reused_tokens=outcome.reused_tokens,
        )
        return Served(worker, outcome)

    async def _ask[Answer: (pb.QueryResponse, pb.RenderResponse)](
        self, model: str | None, call: Callable[[Link], Awaitable[Answer]]
    ) -> Answer:
        """For what needs no slot, and so can be asked of any worker."""
        deadline = time.monotonic() + self._queue_seconds
        for _ in range(MOST_FAILURES):
            link = min(await self._fleet.usable(model, deadline), key=lambda link: link.status.backlog_seconds)
            try:
                response = await call(link)
            except grpc.aio.AioRpcError as error:
                link.avoid()
                failure = BadGateway(f"worker {link.id} failed: {error.details()}")
                continue
            if response.HasField("refusal"):
                raise EngineRefusal(response.refusal.status, response.refusal.body)
            return response
        raise failure
