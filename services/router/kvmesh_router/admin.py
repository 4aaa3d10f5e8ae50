"""What an operator sees of the workers and can do to them."""

from dataclasses import dataclass

import grpc
from msgspec import Raw

from kvmesh.errors import BadGateway, NotFound
from kvmesh.v1 import worker_pb2 as pb
from kvmesh_router.fleet import Fleet, Link


@dataclass(frozen=True)
class WorkerView:
    """`WorkerInfo` in admin.proto has the same fields, and explains them."""

    id: str
    state: str
    address: str
    model: str
    pid: int | None
    engine_pid: int | None
    slots: int
    busy_slots: int
    slot_tokens: list[int]
    unsaved_tokens: int
    context: int
    queued: int
    storage: str | None
    store_bytes: int
    store_quota_bytes: int
    engine_statistics: Raw | None


def _view(link: Link) -> WorkerView:
    status = link.status
    return WorkerView(
        id=link.id,
        state=pb.State.Name(status.state).removeprefix("STATE_").lower() if link.connected else "unreachable",
        address=link.address,
        model=status.model,
        pid=status.pid or None,
        engine_pid=status.engine_pid or None,
        slots=len(status.slots),
        busy_slots=sum(slot.busy for slot in status.slots),
        slot_tokens=[slot.tokens for slot in status.slots],
        unsaved_tokens=sum(slot.unsaved_tokens for slot in status.slots),
        context=status.context,
        queued=status.queued,
        storage=status.storage or None,
        store_bytes=status.store_bytes,
        store_quota_bytes=status.store_quota_bytes,
        engine_statistics=Raw(status.engine_statistics) if status.engine_statistics else None,
    )


def workers(fleet: Fleet) -> list[WorkerView]:
    return [_view(link) for _, link in sorted(fleet.links.items())]


async def set_drained(fleet: Fleet, worker: str, *, drained: bool) -> WorkerView:
    link = fleet.links.get(worker)
    if not link:
        raise NotFound(f"no such worker; there are: {', '.join(sorted(fleet.links))}")
    metadata = fleet.metadata()
    try:
        if drained:
            link.update(await link.stub.Drain(pb.DrainRequest(), metadata=metadata))
        else:
            link.update(await link.stub.Resume(pb.ResumeRequest(), metadata=metadata))
    except grpc.aio.AioRpcError as error:
        raise BadGateway(f"worker {link.id}: {error.details()}") from None
    return _view(link)
