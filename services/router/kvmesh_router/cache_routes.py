"""The /admin/cache routes, which ask every worker and say which ones did not answer."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TYPE_CHECKING

import grpc
import msgspec
from aiohttp import web

from kvmesh.errors import BadRequest, NotFound, Unavailable
from kvmesh.v1 import cache_pb2 as pb
from kvmesh.v1.cache_pb2_grpc import CacheStub
from kvmesh_router.access import Keys
from kvmesh_router.decoding import decode
from kvmesh_router.fleet import Fleet, Link
from kvmesh_router.handlers import json_response
from kvmesh_router.records.book import Book

if TYPE_CHECKING:
    from kvmesh.v1.cache_pb2_grpc import CacheAsyncStub

Unreached = list[dict[str, str]]

_LISTED = 50
_MOST_LISTED = 100_000
_ID_BYTES = 4


class _Purge(msgspec.Struct, forbid_unknown_fields=True):
    tenant: str | None = None
    model: str | None = None
    all: bool = False


class CacheRoutes:
    def __init__(self, fleet: Fleet, keys: Keys, book: Book) -> None:
        self._fleet = fleet
        self._book = book
        self._keys = keys

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/admin/cache", self._stats),
            web.get("/admin/cache/sequences", self._sequences),
            web.post("/admin/cache/verify", self._verify),
            web.post("/admin/cache/purge", self._purge),
        ]

    async def _ask_all[T](self, call: Callable[[CacheAsyncStub], Awaitable[T]]) -> tuple[dict[Link, T], Unreached]:
        answers: dict[Link, T] = {}
        failures = {id: (address, "it has left the fleet") for id, address in self._fleet.departed.items()}

        async def ask(link: Link) -> None:
            try:
                answers[link] = await call(CacheStub(link.channel))
            except grpc.aio.AioRpcError as error:
                failures[link.id] = link.address, str(error.details())
            except asyncio.CancelledError:
                # gRPC cancels the calls on a channel that is closed, as that of a worker which has left is.
                if (task := asyncio.current_task()) and task.cancelling():
                    raise
                failures[link.id] = link.address, "it has left the fleet"

        await asyncio.gather(*map(ask, self._fleet.links.values()))
        unreached = [{"worker": id, "address": at, "reason": why} for id, (at, why) in sorted(failures.items())]
        return dict(sorted(answers.items(), key=lambda answer: answer[0].id)), unreached

    async def _describe(self, listed: int, *tenants: bytes) -> tuple[dict[Link, pb.DescribeResponse], Unreached]:
        request = pb.DescribeRequest(tenants=[*self._keys.every_tenant, *tenants], sequences=listed)
        return await self._ask_all(lambda stub: stub.Describe(request, metadata=self._fleet.metadata()))

    def _owner(self, owner: pb.Owner) -> dict[str, str | None]:
        tenant = self._keys.names.get(owner.tenant, owner.tenant[:_ID_BYTES].hex())
        return {"model": owner.model or None, "tenant": tenant if owner.HasField("tenant") else None}

    async def _stats(self, _request: web.Request) -> web.Response:
        def total(holdings: list[pb.Holding]) -> dict[str, int]:
            fields = {"bytes": "size", "chunks": "chunks", "tokens": "tokens", "sequences": "sequences"}
            return {name: sum(getattr(each, field) for each in holdings) for name, field in fields.items()}

        answers, unreached = await self._describe(0)
        holdings = [holding for answer in answers.values() for holding in answer.holdings]
        by_owner: defaultdict[bytes, list[pb.Holding]] = defaultdict(list)
        for holding in sorted(holdings, key=lambda holding: -holding.size):
            by_owner[holding.owner.SerializeToString()].append(holding)
        workers = [
            {"worker": link.id, **total(list(answer.holdings))}
            | {"quota_bytes": link.status.store_quota_bytes, "staging_bytes": answer.staging_bytes}
            for link, answer in answers.items()
        ]
        owners = [{**self._owner(group[0].owner), **total(group)} for group in by_owner.values()]
        return json_response({**total(holdings), "workers": workers, "owners": owners, "unreached": unreached})

    async def _sequences(self, request: web.Request) -> web.Response:
        limit = request.query.get("limit", str(_LISTED))
        if not (limit.isdecimal() and len(limit) < 10 and int(limit) <= _MOST_LISTED):
            raise BadRequest(f"`limit` must be a number up to {_MOST_LISTED}", param="limit")
        answers, unreached = await self._describe(int(limit))
        found = [(link, sequence) for link, answer in answers.items() for sequence in answer.sequences]
        sequences = [
            {"id": each.name.hex(), "worker": link.id, **self._owner(each.owner)}
            | {"tokens": each.tokens, "used": each.used}
            for link, each in sorted(found, key=lambda pair: -pair[1].used)[: int(limit)]
        ]
        return json_response({"sequences": sequences, "unreached": unreached})

    async def _verify(self, _request: web.Request) -> web.Response:
        answers, unreached = await self._ask_all(
            lambda stub: stub.Verify(pb.VerifyRequest(), metadata=self._fleet.metadata())
        )
        workers = [
            {"worker": link.id, "chunks": it.chunks, "bytes": it.size, "damaged": it.damaged, "dropped": it.dropped}
            for link, it in answers.items()
        ]
        return json_response({"workers": workers, "unreached": unreached})

    async def _order(self, wish: _Purge) -> pb.PurgeRequest:
        """A name that matches nothing is refused, since it would look like a purge that worked."""
        order = pb.PurgeRequest(model=wish.model, tenants=self._keys.every_tenant)
        if wish.all == (wish.tenant is not None or wish.model is not None):
            raise BadRequest("say what to purge: a `tenant`, a `model` or both, or else `all`")
        if wish.all:
            return order
        named = self._keys.possible_tenants(wish.tenant or "")
        answers, _ = await self._describe(0, *named)
        owners = [holding.owner for answer in answers.values() for holding in answer.holdings]
        models = {*self._fleet.models(), *(owner.model for owner in owners)} - {""}
        if wish.model is not None and wish.model not in models:
            raise NotFound(f"no model is named {wish.model!r}; there are: {', '.join(sorted(models))}", param="model")
        if wish.tenant is not None:
            tenants = {*self._keys.every_tenant, *(owner.tenant for owner in owners)} - {b""}
            order.doomed_tenants.extend(t for t in tenants if t in named or t[:_ID_BYTES].hex() == wish.tenant)
            if not order.doomed_tenants:
                raise NotFound("no tenant has that name, key or id", param="tenant")
        return order

    async def _purge(self, request: web.Request) -> web.Response:
        order = await self._order(wish := decode(await request.read(), _Purge))
        answers, unreached = await self._ask_all(lambda stub: stub.Purge(order, metadata=self._fleet.metadata()))
        # Records hold no text, and workers report it if the indexer is down.
        with suppress(Unavailable):
            tenants: list[bytes | None] = [*order.doomed_tenants]
            for tenant in tenants or [None]:
                await self._book.drop(tenant=tenant, model=wish.model)
        workers = [
            {"worker": link.id, "bytes": answer.size, "slots": answer.slots, "remains": list(answer.remains)}
            for link, answer in answers.items()
        ]
        return json_response({"workers": workers, "unreached": unreached})
