"""The rates of simulated workers: the published ones, a file's, or those that a running worker has measured."""

from pathlib import Path
from statistics import mean
from typing import Annotated

import grpc
import msgspec

from kvmesh import rpc
from kvmesh.cost import UNMEASURED_LINK, Rates
from kvmesh.errors import SetupError
from kvmesh.trust import Trust
from kvmesh.v1 import worker_pb2 as pb
from kvmesh.v1.worker_pb2_grpc import WorkerStub

_Positive = Annotated[float, msgspec.Meta(gt=0)]
_Seconds = Annotated[float, msgspec.Meta(ge=0)]


class Speeds(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """As `Rates` in worker.proto, with one rate in bytes a second for all links."""

    prefill: Annotated[tuple[_Positive, ...], msgspec.Meta(min_length=1)]
    decode: _Positive
    save: _Seconds
    restore: _Seconds
    token_bytes: Annotated[int, msgspec.Meta(gt=0)]
    link: _Positive = UNMEASURED_LINK

    def rates(self, workers: list[str]) -> Rates:
        links = dict.fromkeys(workers, self.link)
        return Rates(self.prefill, self.decode, self.save, self.restore, self.token_bytes, links)


# SmolLM2-135M on two cores; docs/simulation.md says where each figure is from.
PUBLISHED = Speeds((9.121 / 4096,), 1 / 135, 0.057 / 4096, 0.049 / 4096, 23_040, 338e6)


def read_speeds(path: Path) -> Speeds:
    try:
        return msgspec.json.decode(path.read_text("utf-8-sig"), type=Speeds)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise SetupError(f"{path} does not hold rates: {error}") from None


async def worker_speeds(address: str, trust: Trust) -> Speeds:
    async with rpc.open_channel(address, trust) as channel:
        call = WorkerStub(channel).Watch(pb.WatchRequest(), metadata=rpc.call_metadata(trust), timeout=10)
        try:
            rates = (await anext(aiter(call))).rates
        except grpc.aio.AioRpcError as error:
            raise SetupError(f"no worker at {address} gave its rates: {error.details()}") from None
    if not rates.prefill:
        raise SetupError(f"the worker at {address} has not started its engine yet")
    if rates.fixed_bytes or not rates.token_bytes:
        raise SetupError(f"only state that can be cut at any token is simulated, and the model at {address} has other")
    link = mean(rates.links.values()) if rates.links else UNMEASURED_LINK
    return Speeds(tuple(rates.prefill), rates.decode, rates.save, rates.restore, rates.token_bytes, link)
