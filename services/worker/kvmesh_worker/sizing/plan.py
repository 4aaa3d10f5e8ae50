"""From a model, its flags and a machine to slots, context, KV type and threads. No I/O."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from kvmesh_worker.sizing.machine import Machine
from kvmesh_worker.sizing.memory import CONTEXT_STEP, Footprint, footprint, host_peak, own_checkpoints
from kvmesh_worker.sizing.settings import BLOCK_BYTES, HOST, OLDER_BUILD, Settings

_MOST_SLOTS = 4
# Coding agents need this much, so slots go before the context falls below it.
_WANTED_CONTEXT = 65_536
_LONGEST_CONTEXT = 131_072
_SHORTEST_CONTEXT = 2_048
# Of what the weights leave. The rest is for staging and for other programs.
_HOST_SHARE = 0.7
# With less than this to spare, llama-server's --fit moves layers to the host.
_GPU_MARGIN = 1 << 30


@dataclass(frozen=True)
class Measured:
    """What `kvmesh probe` found for one slot."""

    kv_type: str
    context: int
    # A longer context failed. Otherwise the probe did not look further.
    is_limit: bool


@dataclass(frozen=True)
class Wishes:
    """Values that are given are kept. `workers` engines share the machine."""

    workers: int = 1
    slots: int | None = None
    context: int | None = None
    threads: int | None = None


@dataclass(frozen=True)
class Reason:
    topic: str
    text: str
    warning: bool = False


@dataclass(frozen=True)
class Plan:
    # With the KV types that were chosen.
    settings: Settings
    slots: int
    context: int
    threads: int
    gpu_layers: int
    uses: Footprint
    # Memory that each worker may use for slot files.
    staging_bytes: int
    fits: bool
    reasons: tuple[Reason, ...]

    @property
    def checkpoints(self) -> int:
        return own_checkpoints(self.settings, self.slots, self.context)

    @property
    def kv_bytes(self) -> int:
        return sum(use.kv for use in self.uses.values())


def largest(candidates: Sequence[int], fits: Callable[[int], bool]) -> int | None:
    count = bisect_left(candidates, True, key=lambda candidate: not fits(candidate))
    return candidates[count - 1] if count else None


def with_kv_type(settings: Settings, kv_type: str) -> Settings:
    return replace(settings, key_type=kv_type, value_type=kv_type)


def _kv_bytes(settings: Settings, slots: int, context: int) -> int:
    return footprint(settings, slots, context, 0)[HOST].kv


@dataclass(frozen=True)
class _Room:
    """One engine's part of the machine."""

    settings: Settings
    machine: Machine
    workers: int
    measured: Measured | None
    # Layers may move to the host to make room for the context.
    spill: bool = False

    def idle(self) -> _Room:
        gpus = tuple(replace(gpu, free=gpu.total) for gpu in self.settings.gpus)
        machine = replace(self.machine, memory=self.machine.total_memory)
        return replace(self, settings=replace(self.settings, gpus=gpus), machine=machine)

    def gpu_layers(self, slots: int, context: int) -> int:
        everything, given = len(self.settings.layer_bytes), self.settings.gpu_layers
        if not self.settings.gpus:
            return 0
        if given is not None or not self.spill:
            return everything if given is None else min(given, everything)
        return largest(range(everything + 1), lambda layers: not self.full_gpu(slots, context, layers)) or 0

    def full_gpu(self, slots: int, context: int, layers: int, margin: int = _GPU_MARGIN) -> str | None:
        uses = footprint(self.settings, slots, context, layers)
        full = (gpu for gpu in self.settings.gpus if uses[gpu.name].peak > (gpu.free - margin) // self.workers)
        return next((f"{gpu.name}'s free memory" for gpu in full), None)

    def obstacle(self, slots: int, context: int, *, margins: bool = True) -> str | None:
        """What these sizes exceed, if anything."""
        if probed := self.measured:
            proven = _kv_bytes(with_kv_type(self.settings, probed.kv_type), 1, probed.context) // self.workers
            if _kv_bytes(self.settings, slots, context) <= proven:
                margins = False
            elif probed.is_limit:
                return "the limit that the probe measured"
        layers = self.gpu_layers(slots, context)
        if layers and (full := self.full_gpu(slots, context, layers, _GPU_MARGIN * margins)):
            return full
        uses, memory = footprint(self.settings, slots, context, layers), self.machine.memory // self.workers
        weights = uses[HOST].weights + sum(uses[gpu.name].weights for gpu in self.settings.gpus if gpu.unified)
        if host_peak(self.settings, uses) - weights > (memory - weights) * (_HOST_SHARE if margins else 1):
            return f"{_HOST_SHARE:.0%} of the memory that the weights leave" if margins else "the available memory"
        return None


def _room(settings: Settings, machine: Machine, wishes: Wishes, measured: Sequence[Measured]) -> _Room:
    # A result for another type still says how many bytes of KV the machine carries.
    size = BLOCK_BYTES[settings.key_type]
    nearest = min(measured, default=None, key=lambda m: (not m.is_limit, abs(BLOCK_BYTES[m.kv_type] - size)))
    nearest = next((m for m in measured if m.kv_type == settings.key_type == settings.value_type), nearest)
    # Sizes never depend on the engine's release, so that `plan` agrees with `up` before one is installed.
    room = _Room(replace(settings, build=OLDER_BUILD), machine, wishes.workers, nearest)
    least = wishes.slots or 1, wishes.context or min(_SHORTEST_CONTEXT, settings.model.trained_context)
    return replace(room, spill=bool(room.full_gpu(*least, len(settings.layer_bytes))))


def _kv_type(room: _Room, wishes: Wishes, wanted: int) -> tuple[str | None, str]:
    """Judged on an idle machine: the type is part of every stored chunk's name, so it must not follow the load."""
    settings, idle = room.settings, replace(room.idle(), spill=False)
    if settings.types_given:
        return None, "as given"
    if not (obstacle := idle.obstacle(wishes.slots or 1, wanted)):
        return None, "the most exact of the usual types"
    if not (settings.model.quantizable and settings.flash_attention):
        return None, "q8_0 would need flash attention and a head size that 32 divides"
    if wishes.slots and wishes.context:
        return None, "slots and context are both given; -ctk q8_0 -ctv q8_0 would nearly halve the KV"
    if not _kv_bytes(settings, 1, wanted):
        return None, "the model has no KV"
    return "q8_0", f"{wanted:,} tokens of f16 exceed {obstacle}, even on an idle machine"


def _slots(room: _Room, wishes: Wishes, wanted: int) -> tuple[int, str]:
    if wishes.slots:
        return wishes.slots, "as given"
    if room.spill:
        return 1, "each further slot would move more layers to the host"
    slots = largest(range(1, _MOST_SLOTS + 1), lambda count: not room.obstacle(count, wanted)) or 1
    if slots == _MOST_SLOTS:
        return slots, "the most that are chosen unasked"
    return slots, f"{slots + 1} slots of {wanted:,} tokens exceed {room.obstacle(slots + 1, wanted)}"


def _context(room: _Room, wishes: Wishes, slots: int) -> tuple[int, str]:
    trained = room.settings.model.trained_context
    if wishes.context:
        return wishes.context, "as given"
    longest = min(trained, _WANTED_CONTEXT if room.spill else _LONGEST_CONTEXT)
    if not room.obstacle(slots, longest):
        return longest, "the model's trained context" if longest == trained else "the most that is chosen unasked"
    steps = range(_SHORTEST_CONTEXT, longest, CONTEXT_STEP)
    context = largest(steps, lambda tokens: not room.obstacle(slots, tokens)) or min(longest, _SHORTEST_CONTEXT)
    return context, f"more would exceed {room.obstacle(slots, min(longest, context + CONTEXT_STEP))}"


def plan(settings: Settings, machine: Machine, wishes: Wishes, measured: Sequence[Measured] = ()) -> Plan:
    trained, everything = settings.model.trained_context, len(settings.layer_bytes)
    wanted = wishes.context or min(trained, _WANTED_CONTEXT)
    kv_type, type_reason = _kv_type(_room(settings, machine, wishes, measured), wishes, wanted)
    settings = with_kv_type(settings, kv_type) if kv_type else settings
    room = _room(settings, machine, wishes, measured)
    slots, slots_reason = _slots(room, wishes, wanted)
    context, context_reason = _context(room, wishes, slots)
    layers = room.gpu_layers(slots, context)
    if not settings.gpus:
        layers_reason = "no GPU is in use"
    elif settings.gpu_layers is not None:
        layers_reason = "as given"
    else:
        layers_reason = "all fit" if layers == everything else "no more fit; the host computes the rest, more slowly"
    reasons = [
        Reason("slots", slots_reason),
        Reason("context", context_reason),
        Reason("KV type", type_reason),
        Reason("threads", "as given" if wishes.threads else f"one engine's share of {machine.cores} cores"),
        Reason("GPU layers", layers_reason),
    ]
    if probed := room.measured:
        bound = "at most" if probed.is_limit else "at least"
        reasons.append(Reason("probe", f"kvmesh probe measured {bound} {probed.context:,} tokens of {probed.kv_type}"))
    if obstacle := room.obstacle(slots, context, margins=False):
        reasons.append(Reason("fit", f"{slots} x {context:,} tokens exceed {obstacle}", warning=True))
    if context > trained:
        reasons.append(Reason("training", f"the engine may cap a slot at the trained {trained:,} tokens", warning=True))
    left = machine.memory // wishes.workers - host_peak(settings, footprint(room.settings, slots, context, layers))
    # A worker turns checkpoints off on a build that does not save them.
    unchecked = settings.checkpoints is None and not settings.build.saves_checkpoints
    return Plan(
        settings=settings,
        slots=slots,
        context=context,
        threads=wishes.threads or max(1, machine.cores // wishes.workers),
        gpu_layers=layers,
        uses=footprint(replace(settings, checkpoints=0) if unchecked else settings, slots, context, layers),
        staging_bytes=max(0, left // 3),
        fits=not obstacle,
        reasons=tuple(reasons),
    )
