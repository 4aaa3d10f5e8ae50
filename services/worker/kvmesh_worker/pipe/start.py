"""Starts a subprocess engine, and learns what it can do."""

import os
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
import structlog

from kvmesh.errors import ApiError, SetupError
from kvmesh.prefix import Tokens, digest
from kvmesh.tasks import in_thread
from kvmesh_worker.archive import Archive
from kvmesh_worker.engine import Engine, EngineDown, EngineFacts, StateRefused, Usage
from kvmesh_worker.llama import identity, probe
from kvmesh_worker.pipe import state
from kvmesh_worker.pipe.adapter import PipeEngine, prefill
from kvmesh_worker.pipe.commands import FIRST_TOKEN_SECONDS, Commands
from kvmesh_worker.pipe.link import Link
from kvmesh_worker.pipe.prompts import Prompts
from kvmesh_worker.pipe.protocol import Error, Features, Ok
from kvmesh_worker.pipe.template import ChatTemplate
from kvmesh_worker.pipe.vocabulary import Vocabulary
from kvmesh_worker.slot_file.layout import Layout, UnknownLayout
from kvmesh_worker.staging import Staging
from kvmesh_worker.template_habits import header_tokens

log = structlog.get_logger()

# The least that engines of the base protocol are known to hold. Beyond it they evict without a word.
_SLOTS = 4
_CONTEXT = 2048


@dataclass(frozen=True)
class Program:
    command: Sequence[str]
    # A tokenizer.json.
    tokenizer: Path
    alias: str
    slots: int | None
    context: int | None
    threads: int
    # Seconds that it may stay silent, if not left to the worker's judgement.
    timeout: float | None = None

    @property
    def environment(self) -> Mapping[str, str]:
        # Ours hold secrets, and options that `kvmesh engine` would take for its own.
        kept = {name: value for name, value in os.environ.items() if not name.startswith("KVMESH_")}
        return kept | {"OMP_NUM_THREADS": str(self.threads)}


@dataclass
class Starter:
    """Starts one run after another of the same program."""

    program: Program
    vocabulary: Vocabulary = field(init=False)
    template: ChatTemplate = field(init=False)

    def __post_init__(self) -> None:
        """Blocking."""
        # The cores are the engine's.
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
        self.vocabulary = Vocabulary(self.program.tokenizer)
        self.template = ChatTemplate(self.vocabulary)

    @asynccontextmanager
    async def run(self, archive: Archive) -> AsyncIterator[Engine]:
        """Raises SetupError, with the engine's last words, if it cannot start."""
        link = await Link.open(self.program.command, self.program.environment, self.program.timeout)
        try:
            try:
                engine = await self._engine(link, await _greeting(link), archive)
            except (EngineDown, ApiError, StateRefused, UnknownLayout, OSError) as error:
                link.fail(f"its trial of a short prompt and a save failed: {error}")
                raise SetupError(f"the engine cannot start: {await link.failed()}") from None
            yield engine
        finally:
            await link.close()

    async def _engine(self, link: Link, features: Features, archive: Archive) -> Engine:
        program, vocabulary, layout = self.program, self.vocabulary, state.layout_of(features)
        slots = _size("--slots", program.slots, features.conversations, _SLOTS)
        context = _size("--ctx", program.context, features.context, min(_CONTEXT, vocabulary.context or _CONTEXT))
        prompts = Prompts(vocabulary, self.template, features.vocabulary or len(vocabulary.pieces))
        if max(vocabulary.endings, default=0) >= prompts.size:
            raise SetupError(f"the tokenizer is another model's: it has stop tokens beyond the engine's {prompts.size}")
        commands = Commands(link, features, slots, prompts.size)
        trims, advice = commands.offers("trim"), ""
        described = (features.identity, features.planes) if features.identity else (program.command, vocabulary.name)
        namespace = bytes([not trims]) + digest(b"line protocol", msgspec.json.encode(described))[1:]
        if layout:
            (ids,) = await in_thread(vocabulary.encode, [probe.TEXT])
            found = await _probe(commands, layout, Tokens.of(ids)[: min(probe.TOKENS, context - 1)], archive.staging)
            namespace = identity.namespace(namespace, found.sketch, archive.store.folder)
        else:
            found = probe.Probe(Usage(0, probe.TOKENS, probe.TOKENS * FIRST_TOKEN_SECONDS))
            missing = ", ".join(name for name in state.NEEDED_COMMANDS if not commands.offers(name))
            advice = f"the engine keeps its conversations itself. The store needs it to announce {missing}."
            log.info("this engine is served without the chunk store", lacks=missing)
        facts = EngineFacts(
            pid=link.pid,
            model=program.alias,
            slots=slots,
            context=context,
            namespace=namespace,
            renderer=digest(namespace, vocabulary.name, msgspec.json.encode([self.template.source, vocabulary.named])),
            layout=layout,
            header_tokens=await header_tokens(prompts.of_chat, rewinds=trims),
            survives_repeats=True,
            # The slot is worth choosing for any prompt that repeats its last one up to the reply.
            sets_marks=not trims,
            saves_marks=False,
            probe=found.usage,
            probe_bytes=found.file_bytes,
            sketch=found.sketch,
            advice=advice,
            piped=True,
            matches_text=not trims,
        )
        return PipeEngine(facts, commands, prompts)


async def _greeting(link: Link) -> Features:
    features = Features()
    while isinstance(line := await link.receive(), Features):
        features = line
    if line != Ok("READY"):
        raise link.fail(line.reason if isinstance(line, Error) else f"it began with {line} instead of READY")
    return features


def _size(option: str, given: int | None, announced: int | None, default: int) -> int:
    if given and announced and given > announced:
        raise SetupError(f"{option} {given} is more than the engine holds: it announces {announced}")
    return given or announced or default


async def _probe(commands: Commands, layout: Layout, tokens: Tokens, staging: Staging) -> probe.Probe:
    """Unlike llama-server, this engine has promised to save, so a failure is an error."""
    usage = await probe.fastest(lambda: prefill(commands, 0, tokens, reuse=False))
    async with staging.blank(len(tokens) * (layout.token_bytes + 32) + 4096, recycle=False) as staged:
        await state.save(commands, 0, layout, staged.path)
        found = await in_thread(probe.examine, staged.path, tokens, probe.Probe(usage))
    if found.layout != layout:
        raise StateRefused("the engine wrote outside its rows")
    await commands.reset(0)
    return found
