"""Takes credentials out of text before it is printed, logged or stored."""

import os
import re

_SECRET_NAME = re.compile(r"TOKEN(?!IZER)|SECRET|PASSWORD|PASSWD|(ACCESS|API|ACCOUNT)_KEY", re.I)
_URL_PASSWORD = re.compile(r"(://[^/\s:@]*):[^/\s]+@")
_URL_QUERY_SECRET = re.compile(
    r"([?&][\w.-]*(?:token|secret|password|key|sig|signature|credential)=)[^&\s'\"]+", re.I
)
# Replacing shorter values would mangle ordinary words and paths.
_SHORTEST_SECRET = 8


def is_secret_name(name: str) -> bool:
    """Whether an environment variable of this name is likely to hold a credential."""
    return bool(_SECRET_NAME.search(name)) and not name.endswith(("_FILE", "_PATH", "_DIR"))


def redact(text: str) -> str:
    """Mask passwords and signatures in URLs, and the values of secret environment variables."""
    text = _URL_PASSWORD.sub(r"\1:***@", text)
    text = _URL_QUERY_SECRET.sub(r"\1***", text)
    for name in os.environ:
        if is_secret_name(name) and len(value := os.environ.get(name, "")) >= _SHORTEST_SECRET:
            text = text.replace(value, "***")
    return text
