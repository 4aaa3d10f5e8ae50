"""The Cache gRPC service."""

from kvmesh import rpc
from kvmesh_worker.worker import Worker


def services(worker: Worker) -> rpc.Services:
    return {}
