"""Lists and downloads the files of a Hugging Face repository, into that library's own cache."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.utils import httpx  # type: ignore[attr-defined]

from kvmesh.errors import SetupError

LISTING_TIMEOUT_S = 30


@dataclass(frozen=True)
class Snapshot:
    """One commit of a repository, so that files fetched one after another belong together."""

    repository: str
    commit: str | None
    files: tuple[str, ...]

    def download(self, files: Sequence[str]) -> Path:
        """Fetches those of the files that are not here yet, and returns the folder that holds them."""
        if missing := [file for file in files if file not in self.files]:
            raise SetupError(f"{self.repository} has no {missing[0]}")
        try:
            paths = [huggingface_hub.hf_hub_download(self.repository, file, revision=self.commit) for file in files]
        except (OSError, RuntimeError, httpx.HTTPError) as error:
            raise _explain(self.repository, error) from error
        return Path(paths[0].removesuffix(files[0])).absolute()


def snapshot(repository: str) -> Snapshot:
    """The newest commit or, if the hub cannot be reached, as much as some program downloaded before."""
    try:
        info = huggingface_hub.model_info(repository, timeout=LISTING_TIMEOUT_S)
    except (errors.OfflineModeIsEnabled, httpx.TransportError) as error:
        if cached := _cached(repository):
            return cached
        raise _explain(repository, error) from error
    except (OSError, ValueError, httpx.HTTPError) as error:
        raise _explain(repository, error) from error
    return Snapshot(repository, info.sha, tuple(file.rfilename for file in info.siblings or ()))


def _cached(repository: str) -> Snapshot | None:
    try:
        repositories = huggingface_hub.scan_cache_dir().repos
    except errors.CacheNotFound:
        return None
    commits = [c for r in repositories if (r.repo_type, r.repo_id) == ("model", repository) for c in r.revisions]
    if not commits:
        return None
    newest = max(commits, key=lambda commit: commit.last_modified)
    files = tuple(file.file_path.relative_to(newest.snapshot_path).as_posix() for file in newest.files)
    print(f"Hugging Face cannot be reached; using only the files of {repository} that are here", file=sys.stderr)
    return Snapshot(repository, newest.commit_hash, files)


def _explain(repository: str, error: Exception) -> SetupError:
    if isinstance(error, errors.GatedRepoError):
        return SetupError(f"{repository} is gated: accept its terms on Hugging Face, and set HF_TOKEN")
    if isinstance(error, errors.RepositoryNotFoundError):
        return SetupError(
            f"{repository} is neither a file or folder here nor a repository on Hugging Face; "
            "for a private one, set HF_TOKEN"
        )
    return SetupError(f"cannot download {repository} from Hugging Face: {' '.join(str(error).split())}")
