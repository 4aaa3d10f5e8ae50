"""Runs each block on the compute device: a device error retries it, then moves to the fallback."""

import time
from collections.abc import Callable, Sequence

import torch

from kvmesh_engine import devices
from kvmesh_engine.blocks import Block, Weights
from kvmesh_engine.config import StreamConfig
from kvmesh_engine.conveyor import Conveyor
from kvmesh_engine.logs import logger
from kvmesh_engine.statistics import Statistics


class Runner:
    def __init__(
        self, blocks: Sequence[Block], config: StreamConfig, statistics: Statistics, host_memory: int | None = None
    ) -> None:
        self._blocks, self._config, self._host_memory = blocks, config, host_memory
        self.statistics = statistics
        self.device = torch.device(config.compute_device)
        self._conveyor: Conveyor | None = None
        self._persist(self._open)

    def _open(self) -> Conveyor:
        self._conveyor = self._conveyor or Conveyor(self._blocks, self.device, self._config, self._host_memory)
        return self._conveyor

    def close(self) -> None:
        if self._conveyor:
            self._conveyor.feed.close()
        self._conveyor = None

    def run[T](self, index: int, work: Callable[[Weights, torch.device], T]) -> T:
        """`work` may be called again after it failed halfway, and then perhaps with another device."""

        def attempt() -> T:
            conveyor, started = self._open(), time.perf_counter()
            try:
                result = work(conveyor.take(index), self.device)
            finally:
                conveyor.release(index)
                # A GPU reports its errors and its time only now, and the buffer must be idle before it is reused.
                devices.synchronize(self.device)
            if self._blocks[index].is_layer:
                self.statistics.record((time.perf_counter() - started) * 1000)
            return result

        return self._persist(attempt)

    def _persist[T](self, attempt: Callable[[], T]) -> T:
        retries = self._config.retries
        while True:
            try:
                return attempt()
            except (RuntimeError, MemoryError) as error:
                if not devices.is_device_error(error):
                    raise
                self.statistics.errors_caught += 1
                logger().warning("device error", device=str(self.device), error=str(error).partition("\n")[0])
                fallback = torch.device(self._config.fallback_device or self.device)
                if retries:
                    retries -= 1
                    self.statistics.retries += 1
                elif fallback != self.device:
                    logger().warning("moving to the fallback device", device=str(fallback))
                    self.close()
                    self.device, retries = fallback, self._config.retries
                    self.statistics.fallbacks += 1
                else:
                    raise

    def memory(self) -> dict[str, object]:
        facts: dict[str, object] = {"device": str(self.device), "used_bytes": devices.used_bytes(self.device)}
        if not self._conveyor:
            return facts
        plan = self._conveyor.plan
        layers = {index for index, block in enumerate(self._blocks) if block.is_layer}
        return facts | {
            "budget_bytes": self._conveyor.budget,
            "weights_bytes": sum(block.size for block in self._blocks),
            "planned_bytes": plan.peak,
            "resident_layers": len(layers & plan.resident),
            "streamed_layers": len(layers - plan.resident),
            "prefetched": self._conveyor.feed.prefetched,
        }
