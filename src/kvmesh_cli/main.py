"""The `kvmesh` command."""

import atexit
import gc
import os
import resource
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any

import typer
import uvloop
from typer.core import TyperGroup

from kvmesh.errors import SetupError
from kvmesh.trust import ensure_secret
from kvmesh_cli import options as o
from kvmesh_cli import serve
from kvmesh_cli.bench import commands as bench
from kvmesh_cli.bench.simulate.command import simulate
from kvmesh_cli.engine_command import engine
from kvmesh_cli.operate import commands as operate
from kvmesh_cli.sizing import commands as sizing


class _Commands(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        """Wraps each command's first sentence, which typer would cut off."""
        rows = [(name, command.get_short_help_str(sys.maxsize)) for name, command in self.commands.items()]
        with formatter.section("Commands"):
            formatter.write_dl(rows)

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        return super().parse_args(ctx, [*args[1:], "--help"] if args[:1] == ["help"] else args)

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        """`bench` takes engine flags as arguments, so it cannot be a group: `bench simulate` is a name with a space."""
        joined = " ".join(args[:2])
        return super().resolve_command(ctx, [joined, *args[2:]] if joined in self.commands else args)


app = typer.Typer(
    cls=_Commands,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(asked: bool) -> None:
    if asked:
        print("kvmesh", version("kvmesh"))
        raise typer.Exit


@app.callback()
def _options(
    _version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """One durable prompt cache for any number of llama.cpp servers. Begin with `kvmesh up`."""


app.command()(serve.up)
app.command("doctor", help="Try a save, a restore and a continuation, and say what is cached. Takes up's options.")(
    serve.doctor
)
for command in (serve.router, serve.indexer, serve.worker, engine, operate.status, sizing.plan, sizing.probe):
    app.command()(command)
app.command()(bench.bench)
app.command("bench simulate")(simulate)
app.add_typer(operate.cache, name="cache", cls=_Commands)


@app.command()
def health(
    address: Annotated[str, typer.Argument(parser=o.parse_address, metavar="HOST:PORT", help="Its gRPC address.")],
    tls_ca: o.TlsCa = None,
) -> None:
    """Exit with 0 if a router, indexer or worker can serve, else with 1."""
    from kvmesh import rpc

    async def check() -> bool:
        async with rpc.open_channel(address, o.trust(None, None, None, None, tls_ca)) as channel:
            return await rpc.is_serving(channel)

    if not uvloop.run(check()):
        raise SetupError(f"{address} is not serving, or is not a gRPC port")


@app.command()
def secret(files: Annotated[list[Path], typer.Argument(metavar="FILE")]) -> None:
    """Write a random token or password into each file that does not exist yet."""
    for file in files:
        ensure_secret(file.expanduser())


def main() -> None:
    # gRPC's own log lines repeat, less clearly, what we report.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    # We start children only by exec, for which gRPC need not stop its threads.
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    # Imports make many objects and no garbage, and at exit there is no need to look for any.
    gc.set_threshold(5000)
    atexit.register(gc.freeze)
    # macOS allows 256 open files by default, fewer than a full queue has connections.
    files, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(files, min(most, 10_240)), most))
    try:
        app(prog_name="kvmesh")
    except (SetupError, OSError) as error:
        if failure_file := os.environ.get(o.FAILURE_FILE):
            Path(failure_file).write_text(str(error))
            sys.exit(1)
        sys.exit(f"kvmesh: {error}")
