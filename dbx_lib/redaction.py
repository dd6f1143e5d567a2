"""Takes credentials out of text before it is printed, logged or stored."""

import os
import re

_SECRET_NAME = re.compile(
    r"TOKEN(?!IZER)|SECRET|PASSWORD|PASSWD|(ACCESS|API|ACCOUNT|STORAGE)_KEY|CONNECTION_STRING", re.I
)
_URL_PASSWORD = re.compile(r"(://[^/\s:@]*):[^/\s]+@")
_ABOUT_A_SECRET = ("_FILE", "_PATH", "_DIR", "_SCOPE", "_NAME", "SECRET_ID")
# Only where the user part is a credential: in abfss:// it names a container.
_URL_TOKEN = re.compile(r"(https?://)[^/\s:@]+@")
_URL_SLASHED_PASSWORD = re.compile(r"(://[^/\s:@]+):(?!\d+/)[^\s@]+@")
_URL_QUERY_SECRET = re.compile(
    r"([?&][\w.-]*(?:token|secret|password|key|sig|signature|credential)=)[^&\s'\"]+", re.I
)
# Replacing shorter values would mangle ordinary words and paths.
_SHORTEST_SECRET = 8


def is_secret_name(name: str) -> bool:
    """Whether an environment variable of this name is likely to hold a credential."""
    return bool(_SECRET_NAME.search(name)) and not name.endswith(_ABOUT_A_SECRET)


def redact(text: str) -> str:
    """Mask passwords and signatures in URLs, and the values of secret environment variables."""
    text = _URL_PASSWORD.sub(r"\1:***@", text)
    text = _URL_SLASHED_PASSWORD.sub(r"\1:***@", text)
    text = _URL_TOKEN.sub(r"\1***@", text)
    text = _URL_QUERY_SECRET.sub(r"\1***", text)
    for name in os.environ:
        if is_secret_name(name) and len(value := os.environ.get(name, "")) >= _SHORTEST_SECRET:
            text = text.replace(value, "***")
    return text


def redact_setting(text: str) -> str:
    """Like `redact`, but a local path stays usable even if a password happens to be part of it."""
    return text if text.startswith(("/", "dbfs:")) else redact(text)
