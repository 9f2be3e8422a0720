"""The user's Kaggle account, as far as aptos needs it: its name, and the secrets to keep out of messages.

Logging in is left to the official client.
"""

import json
import os
import re
import sys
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
    folder = other if sys.platform == "linux" and not usual.exists() else usual
    return Path(os.environ.get("KAGGLE_CONFIG_DIR") or folder, "kaggle.json")


def _tokens() -> list[str]:
    token = os.environ.get("KAGGLE_API_TOKEN", "")  # a token, or the path of one
    files = (Path.home() / ".kaggle" / name for name in ("access_token", "access_token.txt"))
    return list(filter(None, [_text(token) or token, *map(_text, files)]))


def _login() -> dict[str, Any]:
    """What `kaggle auth login` has stored."""
    return _fields(Path.home() / ".kaggle" / "credentials.json")


def _key_removals() -> list[str]:
    """What it takes to be rid of the user's keys."""
    variable = ["unset KAGGLE_KEY"] if "KAGGLE_KEY" in os.environ else []
    return variable + ([f"remove {_key_file()}"] if "key" in _fields(_key_file()) else [])


def stored_username() -> str | None:
    """The name beside the user's key, found without a request, unless the client would log in as someone else.

    It tries a token, then a key, then the stored login. The first and the last bring their own name.
    """
    if _tokens() or (_login() and not _key_removals()):
        return None
    name = os.environ.get("KAGGLE_USERNAME") or _fields(_key_file()).get("username")
    return str(name) if name else None


def login_advice() -> str:
    """How to get valid credentials. The client takes a key unchecked, so an expired one hides a fresh login."""
    removals = " and ".join(_key_removals())
    first = f"The client prefers an old key to a new login, so first {removals}. " if removals else ""
    return (
        f"{first}Run `kaggle auth login`, or make a token at https://www.kaggle.com/settings/api and save it as "
        "~/.kaggle/access_token."
    )


def _secrets() -> list[str]:
    stored = [*_fields(_key_file()).items(), *_login().items()]
    found = [
        os.environ.get("KAGGLE_KEY", ""),
        *_tokens(),
        *(str(value) for name, value in stored if name.endswith(("key", "token"))),
    ]
    return sorted((word for secret in found for word in secret.split() if len(word) >= _SHORTEST_SECRET), key=len)


def redact(text: str) -> str:
    """The client's words without keys, tokens, a proxy's password or the signature of a download link."""
    for secret in reversed(_secrets()):
        text = text.replace(secret, HIDDEN)
    return _URL_SECRETS.sub(HIDDEN, text)
