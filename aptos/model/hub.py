"""Files from the Hugging Face hub, which users name as `hf-hub:OWNER/NAME`, or with `@REVISION` after that."""

from pathlib import Path

from aptos.utils.errors import AptosError, first_line
from aptos.utils.files import PathLike

HUB_PREFIX = "hf-hub:"


def is_on_hub(name: PathLike) -> bool:
    return str(name).startswith(HUB_PREFIX)


def hub_folder(name: PathLike, patterns: list[str]) -> Path:
    """The repository's folder in the hub's cache, with its files that match `patterns`. Offline, the cache will do."""
    from huggingface_hub import snapshot_download

    repository, _, revision = Path(name).as_posix().removeprefix(HUB_PREFIX).partition("@")
    try:
        return Path(snapshot_download(repository, revision=revision or None, allow_patterns=patterns))
    except Exception as error:  # the hub's client and its HTTP library each raise their own kinds
        raise AptosError(
            f"{name}: could not be downloaded ({first_line(error)}). Check the name, which is hf-hub:OWNER/NAME, and "
            "the connection. For a private repository, run `hf auth login` first."
        ) from error
