"""The user's Kaggle account, as far as aptos needs it: its name, and the secrets to keep out of messages.

Logging in is left to the official client.
"""

import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

HIDDEN = "[hidden]"
_SHORTEST_SECRET = 4
_URL_SECRETS = re.compile(r"(?<=://)[^/\s@]+(?=@)|(?<=\w\?)[\w-]+=\S+|(?<=Bearer )[\w.~+/=-]+")


def _text(path: str | Path) -> str:
    with suppress(OSError, ValueError):
        return Path(path).read_text().strip()
    return ""


def _fields(path: Path) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(stored := json.loads(_text(path)), dict):
            return stored
    return {}


def _key_file() -> Path:
    """Where the client looks for `kaggle.json`."""
    usual = Path.home() / ".kaggle"
    other = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "kaggle")
    return Path(os.environ.get("KAGGLE_CONFIG_DIR") or (usual if usual.exists() else other), "kaggle.json")


def stored_username() -> str | None:
    """The name beside the user's key, found without a request. A token has none."""
    name = os.environ.get("KAGGLE_USERNAME") or _fields(_key_file()).get("username")
    return str(name) if name else None


def _secrets() -> list[str]:
    folder, token = Path.home() / ".kaggle", os.environ.get("KAGGLE_API_TOKEN", "")
    stored = [*_fields(_key_file()).items(), *_fields(folder / "credentials.json").items()]
    found = [
        os.environ.get("KAGGLE_KEY", ""),
        _text(token) or token,  # the variable holds a token, or the path of one
        *(_text(folder / name) for name in ("access_token", "access_token.txt")),
        *(str(value) for name, value in stored if name.endswith(("key", "token"))),
    ]
    return sorted((word for secret in found for word in secret.split() if len(word) >= _SHORTEST_SECRET), key=len)


def redact(text: str) -> str:
    """The client's words without keys, tokens, a proxy's password or the signature of a download link."""
    for secret in reversed(_secrets()):
        text = text.replace(secret, HIDDEN)
    return _URL_SECRETS.sub(HIDDEN, text)
