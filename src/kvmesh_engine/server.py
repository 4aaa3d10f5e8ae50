"""Reads commands and answers each with exactly one last line, whatever it holds."""

import os
from collections.abc import Iterable
from queue import SimpleQueue
from threading import Event, Thread
from weakref import WeakValueDictionary

import structlog

from kvmesh_engine.conversations import Conversations, Say
from kvmesh_engine.protocol import Cancel, Command, Quit, Refusal, Request, parse

log = structlog.get_logger()


def _read(lines: Iterable[bytes], commands: SimpleQueue[Command | Refusal]) -> None:
    """Runs beside the model, so that a cancel reaches a request that is running or has yet to start."""
    unfinished: WeakValueDictionary[str, Event] = WeakValueDictionary()
    try:
        for line in lines:
            if not line.strip():
                continue
            try:
                command = parse(os.fsdecode(line.rstrip(b"\r\n")))
            except Refusal as refusal:
                commands.put(refusal)
                continue
            if isinstance(command, Request):
                unfinished[command.id] = command.cancelled
            elif isinstance(command, Cancel) and (cancelled := unfinished.get(command.id)):
                cancelled.set()
            commands.put(command)
    finally:
        commands.put(Quit())


def serve(conversations: Conversations, lines: Iterable[bytes], say: Say) -> None:
    commands: SimpleQueue[Command | Refusal] = SimpleQueue()
    say(conversations.features())
    say("READY")
    Thread(target=_read, args=(lines, commands), daemon=True).start()
    while not isinstance(command := commands.get(), Quit):
        if isinstance(command, Cancel):
            continue
        try:
            if isinstance(command, Refusal):
                raise command
            reply = conversations.answer(command, say)
        except (Refusal, OSError, ValueError, RuntimeError, MemoryError) as error:
            reply = f"ERROR {' '.join(str(error).split()) or 'oom'}"
            if not isinstance(error, Refusal):
                log.warning("command failed", command=type(command).__name__, reply=reply)
        say(reply)
