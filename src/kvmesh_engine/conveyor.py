"""A model's blocks on one compute device, within a budget."""

from collections.abc import Sequence

import torch

from kvmesh_engine import devices, residency
from kvmesh_engine.blocks import Block, Weights
from kvmesh_engine.config import StreamConfig
from kvmesh_engine.feeds import Copied, Feed, Mapped

# Of the memory that is free, the rest is left for KV, activations and the page cache.
_SHARE_OF_FREE = 0.75


class Conveyor:
    """`host_memory` is the RAM that is free for this process, where the caller knows better than the system."""

    def __init__(
        self, blocks: Sequence[Block], device: torch.device, config: StreamConfig, host_memory: int | None = None
    ) -> None:
        self.device, self._blocks = device, blocks
        sizes = [block.size for block in blocks]
        budget = config.budget
        if budget is None:
            free = host_memory if host_memory is not None and device.type == "cpu" else devices.free_bytes(device)
            in_place = all(not s.extent and s.tensor.device == device for b in blocks for s in b.stored.values())
            budget = max(2 * max(sizes), sum(sizes)) if in_place else int(free * _SHARE_OF_FREE)
        self.budget = budget
        mapped = device.type == "cpu" and all(block.extents for block in blocks)
        rooms = [max(map(_mapped_room, blocks))] if mapped else [2, 1] if config.prefetch else [1]
        self.plan = residency.plan(sizes, budget, config.mode, rooms)
        self._resident = {
            index: {name: item.copy_to(device, blocks[index].dtype) for name, item in blocks[index].stored.items()}
            for index in sorted(self.plan.resident)
        }
        streamed = [block for index, block in enumerate(blocks) if index not in self._resident]
        self._following = dict(zip(streamed, streamed[1:] + streamed[:1], strict=True))
        self.feed: Feed = (
            Mapped(streamed, device, prefetch=config.prefetch)
            if mapped
            else Copied(streamed, device, buffers=int(self.plan.room))
        )

    def take(self, index: int) -> Weights:
        if index in self._resident:
            return self._resident[index]
        block = self._blocks[index]
        return self.feed.take(block, self._following[block])

    def release(self, index: int) -> None:
        if index not in self._resident:
            self._blocks[index].drop()


def _mapped_room(block: Block) -> float:
    return 1 + block.converts * sum(extent.stop - extent.start for extent in block.extents) / block.size
