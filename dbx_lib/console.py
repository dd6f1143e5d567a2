"""Messages for the person watching: on stderr, above any progress bar, without credentials."""

import sys

from tqdm import tqdm

from dbx_lib.redaction import redact


def say(message: str) -> None:
    tqdm.write(redact(message), file=sys.stderr)


def warn(message: str) -> None:
    say(f"Warning: {message}")
