"""Lists and downloads the files of a Hugging Face repository, into that library's own cache."""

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
        try:
            folder = Path(huggingface_hub.snapshot_download(repository, local_files_only=True, allow_patterns=[]))
        except OSError:
            raise _explain(repository, error) from error
        files = [file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file()]
        return Snapshot(repository, folder.name, tuple(files))
    except (OSError, ValueError, httpx.HTTPError) as error:
        raise _explain(repository, error) from error
    return Snapshot(repository, info.sha, tuple(file.rfilename for file in info.siblings or ()))


def _explain(repository: str, error: Exception) -> SetupError:
    if isinstance(error, errors.GatedRepoError):
        return SetupError(f"{repository} is gated: accept its terms on Hugging Face, and set HF_TOKEN")
    if isinstance(error, errors.RepositoryNotFoundError):
        return SetupError(
            f"{repository} is neither a file or folder here nor a repository on Hugging Face; "
            "for a private one, set HF_TOKEN"
        )
    return SetupError(f"cannot download {repository} from Hugging Face: {' '.join(str(error).split())}")
