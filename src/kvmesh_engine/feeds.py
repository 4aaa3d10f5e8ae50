"""The two ways in which a streamed block reaches the compute device, the next one loading meanwhile."""

import resource
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Protocol

import torch
from torch import Tensor

from kvmesh_engine.blocks import Block, Weights


class Feed(Protocol):
    prefetched: int

    def take(self, block: Block, following: Block) -> Weights:
        """The block's weights, valid until the next call. The caller has waited for every kernel on earlier ones."""

    def close(self) -> None: ...


def _buffer(blocks: Sequence[Block], device: torch.device, *, pinned: bool = False) -> Tensor:
    size = max((block.size for block in blocks), default=0)
    return torch.empty(size, dtype=torch.uint8, device=device, pin_memory=pinned)


class Mapped:
    """From a file to the CPU, which computes straight from the page cache unless the type has to change."""

    def __init__(self, blocks: Sequence[Block], device: torch.device, *, prefetch: bool) -> None:
        converted = [block for block in blocks if block.converts]
        buffer = _buffer(converted, device)
        self._views = {block: block.views(buffer) for block in converted}
        self._reader = ThreadPoolExecutor(1, "read-ahead")
        self._reading: Future[None] | None = None
        self._patience = len(blocks) if prefetch else 0
        self._cold_for = self._patience
        self._disk_reads = 0
        self.prefetched = 0

    def take(self, block: Block, following: Block) -> Weights:
        # With everything in the page cache, reading ahead would only take a core from the kernels.
        usage = resource.getrusage(resource.RUSAGE_SELF)
        if (disk_reads := usage.ru_inblock + usage.ru_majflt) != self._disk_reads:
            self._disk_reads, self._cold_for = disk_reads, self._patience
        earlier, self._reading = self._reading, None
        if self._cold_for:
            self._cold_for -= 1
            self._reading = self._reader.submit(following.read_ahead)
            self.prefetched += 1
        if earlier:
            earlier.result()
        if not block.converts:
            return block.tensors
        block.copy_into(self._views[block])
        return self._views[block]

    def close(self) -> None:
        self._reader.shutdown()


class Copied:
    """Through one buffer on the compute device, or through two in turn, which a thread fills."""

    def __init__(self, blocks: Sequence[Block], device: torch.device, *, buffers: int) -> None:
        self._buffers = [_buffer(blocks, device) for _ in range(buffers)]
        self._views = [{block: block.views(buffer) for block in blocks} for buffer in self._buffers]
        on_gpu = device.type == "cuda"
        self._stream = torch.cuda.Stream(device) if on_gpu else None  # type: ignore[no-untyped-call]
        # A GPU copies from the host beside its kernels only out of pinned memory.
        staged = [b for b in blocks if on_gpu and all(tensor.is_cpu for tensor in b.tensors.values())]
        self._staging = _buffer(staged, torch.device("cpu"), pinned=bool(staged))
        self._staged = {block: block.views(self._staging) for block in staged}
        self._loader = ThreadPoolExecutor(1, "prefetch")
        self._loading: tuple[Block, Future[None]] | None = None
        self._turn = 0
        self.prefetched = 0

    def _load(self, block: Block, turn: int) -> None:
        with torch.inference_mode():
            if not self._stream:
                block.copy_into(self._views[turn][block])
                return
            with torch.cuda.stream(self._stream):
                if block in self._staged:
                    block.copy_into(self._staged[block])
                    self._buffers[turn][: block.size].copy_(self._staging[: block.size], non_blocking=True)
                else:
                    block.copy_into(self._views[turn][block])
            # After this the staging buffer is free again, and any stream may read the block.
            self._stream.record_event().synchronize()

    def take(self, block: Block, following: Block) -> Weights:
        turn, loading, self._loading = self._turn, self._loading, None
        if loading and loading[0] is block:
            loading[1].result()
            self.prefetched += 1
        else:
            wait([loading[1]] if loading else [])
            self._load(block, turn)
        if len(self._buffers) > 1:
            self._turn = 1 - turn
            self._loading = following, self._loader.submit(self._load, following, self._turn)
        return self._views[turn][block]

    def close(self) -> None:
        self._loader.shutdown()
