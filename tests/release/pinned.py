"""What the release bf81887 did, and how today's behaviour is compared with it.

Every file in `stored/` comes from that commit and must never be regenerated: users' code, runs
and exports rely on what it records. A later release gets files of its own. The code in this
folder uses only public names, so that it outlives any arrangement of the modules.
"""

import json
from pathlib import Path

STORED = Path(__file__).with_name("stored")

# Lists under these keys may change in one direction. Any other list must stay as it is.
_ALLOWED = {
    "names": lambda old, new: set(old) <= set(new),
    "choices": lambda old, new: new is None or (old is not None and set(old) <= set(new)),
    "required": lambda old, new: set(new) <= set(old),
    "columns": lambda old, new: new[: len(old)] == old,
}


def released(name):
    return json.loads((STORED / f"{name}.json").read_text())


def breaks(old, new, path=()):
    """A line for each part of the description `old` that `new` lacks or has changed."""
    if isinstance(old, dict) and isinstance(new, dict):
        lines = []
        for key in old:
            if key in new:
                lines += breaks(old[key], new[key], (*path, key))
            else:
                lines.append(f"{' / '.join((*path, key))} is gone")
        return lines
    is_kept = old == new or (path[-1] in _ALLOWED and _ALLOWED[path[-1]](old, new))
    return [] if is_kept else [f"{' / '.join(path)} was {old!r} and is {new!r}"]


def assert_kept(old, new):
    if lines := breaks(old, json.loads(json.dumps(new))):
        raise AssertionError("\n".join(["The release behaved differently:", *lines]))
