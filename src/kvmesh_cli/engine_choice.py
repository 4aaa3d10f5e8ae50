"""Which kind of engine the options ask for, and what a worker, or the workers of `up`, then start from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from kvmesh.errors import SetupError
from kvmesh_cli import crew, engine_setup, subprocess_setup
from kvmesh_cli import options as o
from kvmesh_cli.attach import Attachment, attachment, targets
from kvmesh_cli.option_groups import Engines
from kvmesh_worker.process import Source
from kvmesh_worker.sizing.machine import read_memory

# For saved files in memory, where we do not know what the engine leaves.
_STAGING_BYTES = 2 << 30


@dataclass(frozen=True)
class Choice:
    """`sources` and `crew` may download, install and ask servers, so call them before an event loop starts."""

    engines: Engines
    llama: engine_setup.EngineOptions
    attached: Attachment | None
    workers: int

    @classmethod
    def of(cls, engines: Engines, workers: int | None, environment: Mapping[str, str]) -> Choice:
        """`environment` is that of a slot-cache proxy, if it is to count."""
        sizes, flags = (engines.slots, engines.ctx, engines.threads), o.engine_flags(engines.engine_flags)
        llama = engine_setup.EngineOptions(engines.model, engines.alias, engines.llama_server, *sizes, flags)
        attached = None
        if not engines.subprocess:
            if others := engines.given("engine_command", "tokenizer", *subprocess_setup.STREAMING):
                raise SetupError(f"{next(iter(others))} needs --engine subprocess")
            attached = attachment(engines.attach, engines.slot_dir, engines.request_timeout, llama, environment)
        return cls(engines, llama, attached, subprocess_setup.workers(engines, workers))

    def sources(self) -> tuple[Sequence[Source], int]:
        """The attached models or else one engine of our own, and the default for --staging-size."""
        if self.attached:
            return targets(self.attached), _STAGING_BYTES
        if self.engines.subprocess:
            program = subprocess_setup.prepare(self.engines, self.workers)
            return [program], min(_STAGING_BYTES, read_memory()[1] // 8 // self.workers)
        launch, plan = engine_setup.prepare(self.llama, self.workers)
        return [launch], plan.staging_bytes

    def crew(self) -> crew.Crew:
        if self.attached:
            return crew.attached(targets(self.attached))
        if self.engines.subprocess:
            return crew.piped(subprocess_setup.prepare(self.engines, self.workers), self.workers)
        return crew.private(*engine_setup.prepare(self.llama, self.workers), self.workers)
