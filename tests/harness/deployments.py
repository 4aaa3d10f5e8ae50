"""What the checks of the compose files and of the Kubernetes manifests share."""

from pathlib import Path

import typer

from kvmesh_cli.main import app

ROOT = Path(__file__).parent.parent.parent
COMMANDS = typer.main.get_command(app).commands


def assert_accepted(arguments, variables):
    """An unknown option fails the parse, but an unknown variable would be ignored without a word."""
    command = COMMANDS[arguments[0]]
    command.make_context(arguments[0], list(arguments[1:]))
    known = {parameter.envvar for parameter in command.params} | {"KVMESH_ENGINE_FLAGS"}
    assert {name for name in variables if name.startswith("KVMESH_")} <= known
