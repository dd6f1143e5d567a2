"""What earlier releases stored, and how today's behaviour is compared with it.

The files in `stored/` come from bf81887, and those in its folders from later releases. They
stand for what users have stored, so they must never be regenerated.
"""

import json
import tarfile
from pathlib import Path

STORED = Path(__file__).with_name("stored")


def released(name):
    return json.loads((STORED / f"{name}.json").read_text())


def unpack(name, folder):
    """Return what the release went on to, or gave, with this archive."""
    with tarfile.open(STORED / f"{name}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return json.loads((folder / "expected.json").read_text())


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
    return [] if old == new else [f"{' / '.join(path)} was {old!r} and is {new!r}"]


def assert_kept(old, new):
    if lines := breaks(old, json.loads(json.dumps(new))):
        raise AssertionError("\n".join(["The release behaved differently:", *lines]))
