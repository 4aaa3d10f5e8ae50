"""`kvmesh status` and `kvmesh cache`."""

import json
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated

import typer

from kvmesh.errors import SetupError
from kvmesh_cli.operate import views
from kvmesh_cli.operate.remote import Router
from kvmesh_cli.option_groups import grouped
from kvmesh_cli.options import option

cache = typer.Typer(help="Look into the cache of a running kvmesh, check it, or empty it.", no_args_is_help=True)

Json = Annotated[bool, option("json", "Print JSON.")]


def _show(view: Callable[[views.Json], None], answer: views.Json, as_json: bool) -> None:
    """Exits with 1 if a worker did not answer."""
    if as_json:
        print(json.dumps(answer, indent=2))
    else:
        view(answer)
    if complaint := views.unreached(answer):
        sys.exit(complaint)


@grouped
def status(*, router: Router, as_json: Json = False) -> None:
    """Show the workers of a running kvmesh, what it has reused, and why it missed. Exits with 1 if none is ready."""
    answer: views.Json = {**router.call("/admin/workers"), "totals": None, "requests": []}
    # These need the indexer, without which requests are still served.
    with suppress(SetupError):
        answer |= {"totals": router.call("/admin/stats"), **router.call("/admin/requests?limit=100")}
    _show(views.status, answer, as_json)
    if not any(worker["state"] == "ready" for worker in answer["workers"]):
        raise SetupError("no worker is ready")


@cache.command()
@grouped
def stats(*, router: Router, as_json: Json = False) -> None:
    """Add up the stores by worker, model and tenant."""
    _show(views.stats, router.call("/admin/cache"), as_json)


@cache.command()
@grouped
def ls(
    limit: Annotated[int, option("limit", "The most to list.", min=0)] = 50, *, router: Router, as_json: Json = False
) -> None:
    """List the stored sequences, the last used first."""
    _show(views.sequences, router.call(f"/admin/cache/sequences?limit={limit}"), as_json)


@cache.command()
@grouped
def verify(*, router: Router, as_json: Json = False) -> None:
    """Check every chunk against its checksum, and drop the damaged ones. Exits with 1 if there were any."""
    _show(views.verified, answer := router.call("/admin/cache/verify", {}), as_json)
    if any(worker["damaged"] for worker in answer["workers"]):
        raise SetupError("damaged chunks were dropped; their tokens will be computed again")


@cache.command()
@grouped
def purge(
    # Not from the environment, where KVMESH_MODEL is meant for `up`.
    tenant: Annotated[str | None, typer.Option(help="Its name, its id in `cache stats`, or one of its keys.")] = None,
    model: Annotated[str | None, typer.Option(help="Its name in the API.")] = None,
    everything: Annotated[bool, typer.Option("--all", help="Every tenant and model.")] = False,
    *,
    router: Router,
    as_json: Json = False,
) -> None:
    """Remove state from every slot, staging folder and store, and from the index. Conversations' histories stay."""
    if everything == (tenant is not None or model is not None):
        raise SetupError("say what to purge: --tenant, --model or both, or else --all")
    wish = {"tenant": tenant and tenant.strip(), "model": model and model.strip(), "all": everything}
    _show(views.purged, router.call("/admin/cache/purge", wish), as_json)
