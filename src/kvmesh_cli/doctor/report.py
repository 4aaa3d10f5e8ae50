"""A trial's findings in plain words."""

from collections.abc import Iterator

from rich.filesize import decimal

from kvmesh.prefix import rewinds
from kvmesh_cli.doctor.trial import Continuation, Findings
from kvmesh_worker.engine import EngineFacts
from kvmesh_worker.llama.probe import FIRST_SAFE_FORMAT

# Quantized weights move log-probabilities by up to 0.2 between two runs that are batched differently.
_ROUNDING = 0.5
# A checkpoint lies a few tokens before the reply.
_SPARE_TOKENS = 32
_SIXTEEN_BIT_TYPES = (1, 30)


def _resumed(trial: Continuation) -> bool:
    return trial.second.source == "store" and trial.second.reused_tokens >= trial.first.prompt_tokens - _SPARE_TOKENS


def works(found: Findings) -> bool:
    trial = found.continuation
    return bool(trial and _resumed(trial) and (trial.difference or 0) < _ROUNDING)


def _cached(facts: EngineFacts) -> str:
    if not facts.layout:
        return "only what is in the engine's slots; nothing survives an eviction or a restart."
    if facts.snapshots or facts.layout.opaque:
        reach = "from the start to any token" if rewinds(facts.namespace) else "where an earlier prompt ended"
        return f"whole copies of a slot, each with all of its history. They are reused {reach}."
    if facts.layout.rewinds:
        return "every prompt and reply, reusable up to any token. A shared beginning is stored once."
    kind = "recurrent state" if facts.layout.recurrent_bytes else "a sliding window"
    return (
        f"checkpoints before each reply and where prompts fork, since this model has {kind}. "
        "A turn computes its new tokens and at most the previous reply; an edit goes back to the checkpoint before it."
    )


def _size(found: Findings) -> str:
    rates, context = found.rates, found.facts.context
    parts = [f"{decimal(rates.token_bytes)} a token"] if rates.token_bytes else []
    parts += [f"{decimal(rates.fixed_bytes)} a checkpoint"] if rates.fixed_bytes > rates.token_bytes else []
    full = rates.token_bytes * context + rates.fixed_bytes
    text = f"{' and '.join(parts)}, so {decimal(full)} for a full slot of {context:,} tokens."
    if found.facts.snapshots:
        return text
    return f"{text} The store's {decimal(found.quota)} hold {found.quota // max(1, full):,} of those."


def _speed(found: Findings, trial: Continuation) -> str:
    tokens, computing = trial.first.prompt_tokens, found.rates.compute(0, trial.first.prompt_tokens)
    text = f"{tokens:,} tokens take {1000 * computing:,.0f} ms to compute ({tokens / computing:,.0f} a second)"
    if not _resumed(trial):
        return f"{text}."
    saving, restoring = 1000 * found.rates.saving(tokens), 1000 * trial.second.seconds["restore"]
    return f"{text}, {saving:,.0f} ms to save and {restoring:,.0f} ms to restore."


def _outcome(trial: Continuation) -> str:
    turn = trial.second
    text = f"after an eviction, the next turn reused {turn.reused_tokens:,} of {turn.prompt_tokens:,} tokens"
    if trial.difference is None:
        reply = "is the same" if trial.same_reply else "differs, which rounding alone can cause"
        return f"{text}. The engine gave no probabilities to compare with a cold run; the reply {reply}."
    verdict = "match" if trial.difference < _ROUNDING else "DO NOT match"
    return f"{text}. Its log-probabilities {verdict} a cold run's: they differ by {trial.difference:.3f}."


def _changes(found: Findings) -> Iterator[str]:
    facts, layout, trial = found.facts, found.facts.layout, found.continuation
    if not (layout and trial):
        if not (facts.shared or facts.piped):
            yield "Use a newer llama-server, or no --mmproj: this one does not save its slots for this model."
        return
    if not facts.snapshots and found.quota < found.rates.token_bytes * facts.context + found.rates.fixed_bytes:
        yield "Raise --cache-size: the store cannot hold one full slot."
    elif not _resumed(trial):
        yield "Put --data-dir and the slot files on a faster disk, and read the warnings above: nothing was restored."
    if (trial.difference or 0) >= _ROUNDING:
        yield "Do not use the cache with these engine flags: restored state gave another answer."
    if not (found.staged_in_memory or facts.snapshots):
        remedy = "Put --slot-save-path and --slot-dir under /dev/shm" if facts.shared else "Raise --staging-size"
        yield f"{remedy}, if memory allows: saving a full slot writes all of it to disk."
    if layout.opaque and not facts.snapshots:
        yield "Update kvmesh: it does not know this engine's slot files, so each turn is stored whole."
    if layout.full and layout.full.transposed:
        yield "Give the engine --flash-attn on: without it, saving and restoring are slower."
    if layout.full and layout.full.planes[0].ggml_type in _SIXTEEN_BIT_TYPES and not facts.piped:
        yield "Optional: the engine flags -ctk q8_0 -ctv q8_0 about halve the size of a token."
    if not (layout.rewinds or layout.opaque) and layout.version < FIRST_SAFE_FORMAT:
        yield "Optional: a newer llama-server keeps checkpoints of its own, which spares a save in each turn."


def report(found: Findings) -> str:
    facts, trial = found.facts, found.continuation
    rows = {"Model": f"{facts.model}, {facts.slots} slot{'s' * (facts.slots > 1)} of {facts.context:,} tokens."}
    rows |= {"Mode": facts.advice} if facts.advice else {}
    rows["Cached"] = _cached(facts)
    if trial:
        rows |= {"Size": _size(found), "Speed": _speed(found, trial), "Trial": _outcome(trial)}
    lines = [f"{name + ':':8}{text}" for name, text in rows.items()]
    lines += [f"{'Change:':8}{text}" for text in _changes(found)]
    return "\n".join([*lines, "The cache works." if works(found) else "Conversations will NOT resume from the cache."])
