"""Finds llama-server and redis-server, and installs them from conda-forge where there are none."""

import asyncio
import ctypes
import os
import platform
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from kvmesh.errors import SetupError
from kvmesh_cli.provision import cache

CHANNEL = "conda-forge"
LLAMA_CPP = "llama.cpp >=9222"


@dataclass(frozen=True)
class Build:
    name: str
    specs: tuple[str, ...]


def llama_server(given: str | None) -> Path:
    """The program given, else the one on PATH, else conda-forge's best build for this machine."""
    if given:
        return _given("llama-server", given)
    return _on_path("llama-server") or _provide(
        "llama-server", llama_builds(platform.system(), platform.machine(), nvidia_driver=_has_nvidia_driver())
    )


def redis_server(given: str | None) -> Path:
    """The program given, else Redis or Valkey on PATH, else conda-forge's Redis."""
    if given:
        return _given("redis-server", given)
    return _on_path("redis-server") or _on_path("valkey-server") or install("redis-server", "redis-server")


def install(program: str, *specs: str) -> Path:
    """The executable `program` from the conda-forge packages `specs`, or from the package of its own name.

    Only the first call with these specs uses the network. That call runs an event loop, so it cannot be made in one.
    """
    return _provide(program, [Build(program, specs or (program,))])


def llama_builds(system: str, machine: str, *, nvidia_driver: bool) -> list[Build]:
    """The builds of llama.cpp that suit a machine, best first."""
    if (system, machine) == ("Darwin", "arm64"):
        # Every build for Apple silicon has Metal, although the feedstock names them cpu_*.
        return [Build("Metal", (LLAMA_CPP,))]
    cpu = Build("CPU", (f"{LLAMA_CPP} cpu*",))
    return [Build("CUDA", (f"{LLAMA_CPP} cuda*",)), cpu] if nvidia_driver else [cpu]


def _has_nvidia_driver() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


def _on_path(program: str) -> Path | None:
    # Links stay unresolved: Debian's redis-server is one, to a program that acts on the name it is called by.
    found = shutil.which(program)
    return Path(found).absolute() if found else None


def _given(program: str, given: str) -> Path:
    # Path.expanduser would drop a leading "./", and turn the path into a name to look for on PATH.
    expanded = os.path.expanduser(given)  # noqa: PTH111
    if found := _on_path(expanded):
        return found
    if os.sep not in expanded:
        raise SetupError(f"the {program} program {given} is not on PATH; for one in this folder, write ./{given}")
    problem = "is not an executable file" if os.path.lexists(expanded) else "does not exist"
    raise SetupError(f"the {program} program {given} {problem}")


def _provide(program: str, builds: Sequence[Build]) -> Path:
    """Installs the first of the builds that conda-forge has for this machine, unless an earlier call did."""
    prefix = cache.folder("programs") / f"{program}-{cache.key(platform.machine(), [b.specs for b in builds])}"
    executable = prefix / "bin" / program
    # Packages have their prefix written into them, so it cannot be filled elsewhere and renamed.
    # The receipt comes last instead: a prefix without one is what an interrupted installation left.
    receipt = prefix / "kvmesh-build"

    def installed() -> bool:
        return os.access(receipt, os.R_OK) and os.access(executable, os.X_OK)

    if not installed():
        with cache.writing(prefix):
            if not installed():
                receipt.unlink(missing_ok=True)
                shutil.rmtree(prefix, ignore_errors=True)
                build = asyncio.run(_install_first(program, builds, prefix))
                if not os.access(executable, os.X_OK):
                    raise SetupError(f"{CHANNEL}'s {', '.join(build.specs)} has no program named {program}")
                draft = receipt.with_suffix(".partial")
                draft.write_text(build.name)
                draft.replace(receipt)
    if (taken := receipt.read_text()) != builds[0].name:
        print(
            f"Using the {taken} build of {program}: {CHANNEL} had no {builds[0].name} build that suits this machine. "
            f"Delete {prefix} to look again.",
            file=sys.stderr,
        )
    return executable


async def _install_first(program: str, builds: Sequence[Build], prefix: Path) -> Build:
    import rattler
    from rattler import exceptions

    print(f"Installing {program} from {CHANNEL} into {prefix}", file=sys.stderr)
    try:
        client = rattler.Client.default_client()
    except ValueError as error:
        raise SetupError(f"cannot install {program}: this system has no CA certificates for HTTPS") from error
    gateway = rattler.Gateway(cache_dir=cache.folder("conda") / "repodata", client=client, show_progress=True)
    refusals = []
    for build in builds:
        try:
            specs = [rattler.MatchSpec(spec, strict=False) for spec in build.specs]
            records = await rattler.solve(
                [CHANNEL], specs, gateway=gateway, virtual_packages=rattler.VirtualPackage.detect()
            )
            await rattler.install(records, prefix, cache_dir=cache.folder("conda") / "packages", client=client)
        except (exceptions.SolverError, exceptions.InvalidMatchSpecError) as error:
            refusals.append(str(error).strip())
        except (
            exceptions.DetectVirtualPackageError,
            exceptions.GatewayError,
            exceptions.InstallerError,
            exceptions.IoError,
        ) as error:
            raise SetupError(
                f"cannot install {program} from {CHANNEL}: {' '.join(str(error).split())}. "
                f"Check the network and the free disk space, or put your own {program} on PATH."
            ) from error
        else:
            return build
    raise SetupError(f"{CHANNEL} has no {program} for this machine; put your own on PATH. {' '.join(refusals)}")
