"""The user's Kaggle account. Its credentials are left to the official client, and kept out of messages."""

import os
import re

HIDDEN = "[hidden]"
LOGIN_ADVICE = (
    "Run `kaggle auth login`, or make a token at https://www.kaggle.com/settings/api and save it as "
    "~/.kaggle/access_token. The client prefers an old key to a new login, so first unset KAGGLE_KEY and remove "
    "kaggle.json, if you have them."
)
_SHORTEST_SECRET = 4
_SECRETS = re.compile(
    r"(?<=://)[^/\s@]+(?=@)"  # a proxy's password
    r"|(?<=\w\?)[\w-]+=\S+"  # the signature of a download link
    r"|(?<=Bearer )[\w.~+/=-]+|KGAT_\w+"  # a token
    r"|(?<=Invalid header value ).+"  # how Python quotes a malformed one
)


def redact(text: str) -> str:
    """The client's words without secrets."""
    words = " ".join(os.environ.get(name, "") for name in ("KAGGLE_KEY", "KAGGLE_API_TOKEN")).split()
    for secret in sorted(words, key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, HIDDEN)
    return _SECRETS.sub(HIDDEN, text)
