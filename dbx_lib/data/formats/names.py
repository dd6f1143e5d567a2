"""What a file's name tells: whether it is data or clutter, and which split it belongs to."""

import posixpath
import re

CLUTTER_NAMES = ("__macosx", "thumbs.db", "desktop.ini", "@eadir", "_success")
# Only as files: a folder called `license` may well be a class.
SIDECAR_NAMES = ("readme", "license", "dicomdir")
# What data sets keep beside their pictures. Any other file is judged by its content.
SIDECAR_SUFFIXES = (
    *(".txt", ".md", ".csv", ".tsv", ".json", ".xml", ".yaml", ".yml", ".html", ".pdf", ".log"),
    *(".mat", ".npy", ".npz", ".crc", ".db", ".ini", ".py", ".ipynb", ".zip", ".tar", ".gz"),
    *(".license", ".readme"),
    *(".tfw", ".tifw", ".jgw", ".pgw", ".wld", ".prj", ".ovr", ".msk", ".geojson"),
)
_PICTURE_SUFFIXES = (
    *(".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif"),
    *(".jp2", ".dcm", ".dicom"),
)
_CONTAINERS = {r"\.parquet": "parquet", r"\.tfrecord|-\d+-of-\d+$": "tfrecord", r"\.npz": "arrays"}
_SPLIT_WORD = re.compile(
    r"(?i)(?<![a-z])(?:(train)(?:ing)?|(val)(?:id(?:ation)?)?|(test)(?:ing)?)(?![a-z])"
)
# Such a folder is named after a class, which may well be a train.
_OTHER_PARTITION = re.compile(r"(?i)(?<![^/])(?!(?:split|set|subset)=)[^/=]*=[^/]*")


def is_clutter(name: str) -> bool:
    return name.startswith((".", "_started_", "_committed_")) or name.lower() in CLUTTER_NAMES


def is_sidecar(path: str) -> bool:
    name = posixpath.basename(path).lower()
    return name in SIDECAR_NAMES or name.endswith(SIDECAR_SUFFIXES)


def has_picture_suffix(path: str) -> bool:
    return path.lower().endswith(_PICTURE_SUFFIXES)


def container_named(name: str) -> str | None:
    """The type of source for a file of many examples."""
    return next((kind for key, kind in _CONTAINERS.items() if re.search(key, name.lower())), None)


def find_split(path: str) -> tuple[str, str] | None:
    """`train`, `validation` or `test`, and the path up to the end of that word."""
    masked = _OTHER_PARTITION.sub(lambda part: "-" * len(part[0]), path)
    if not (found := _SPLIT_WORD.search(masked)):
        return None
    return ("train", "validation", "test")[(found.lastindex or 1) - 1], path[: found.end()]
