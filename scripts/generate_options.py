"""Writes docs/options.md from the commands' own help."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import typer.main

from kvmesh_cli.main import app

_INTRODUCTION = """\
<!-- Written by scripts/generate_options.py. -->
# Commands and options

An option is described under the first command that takes it. Routes are in [api.md](api.md#routes).

- Each option is also a variable: `--cache-size` is `KVMESH_CACHE_SIZE`. Repeated values are separated by spaces there.
  What `cache purge` removes can be given only on the command line.
- Engine flags follow `--`, or come from `KVMESH_ENGINE_FLAGS`. Some are [reserved](models.md#reserved-flags).
- A size is a number with an optional unit, such as `500MB`, `20g` or `1.5TiB`.
"""


def _commands(group: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from _commands(command, f"{prefix} {name}")
        else:
            yield f"{prefix} {name}", command


def _row(option: Any, context: typer.Context) -> str:
    usage = option.get_help_record(context)[0]
    # Choices say something; the name of a type does not.
    flags = re.sub(r" <\w+( range)?>|<list\[|\]>|[<>]", "", usage)
    default = option.show_default if isinstance(option.show_default, str) else option.default
    if option.is_flag:
        default = "on" if default else None
    cells = f"`{flags}`", "" if default is None else f"{default}", option.help
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def _arguments(command: Any) -> str:
    names = (each.metavar for each in command.params if each.param_type_name == "argument")
    return "".join(" [-- ENGINE_FLAGS...]" if "ENGINE_FLAGS" in name else f" {name}" for name in names)


def page() -> str:
    # The command under which each row stands.
    parts, homes = [_INTRODUCTION], dict[str, str]()
    for name, command in _commands(typer.main.get_command(app), "kvmesh"):
        options = (each for each in command.params if each.param_type_name == "option")
        rows = {_row(option, typer.Context(command)): option.opts[0] for option in options}
        parts.append(f"## {name}\n\n`{name}{_arguments(command)}`: {' '.join(command.help.split())}\n")
        if own := [row for row in rows if homes.setdefault(row, name) == name]:
            parts.append("\n".join(["| Option | Default | |", "|---|---|---|", *own, ""]))
        for home in dict.fromkeys(homes[row] for row in rows if row not in own):
            flags = [f"`{flag}`" for row, flag in rows.items() if homes[row] == home]
            parts.append(f"As for `{home}`: {', '.join(flags)}.\n")
    return "\n".join(parts)


if __name__ == "__main__":
    (Path(__file__).parent.parent / "docs/options.md").write_text(page())
