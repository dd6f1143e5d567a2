"""Text as it enters from the files that users write, and as it leaves for the files that we write.

Every such file is decoded here, so experiments, sheets, lists and annotations take the same
encodings.
"""

import json
import unicodedata

from dbx_lib.errors import InputError, StoreError
from dbx_lib.storage.reading import read_bytes


def read_text(path: str, what: str, *, limit: int | None = None) -> str:
    """A file in UTF-8, 16 or 32, without its byte order mark. Messages call it `what`.

    The text is not normalised, since a path in it must keep the spelling that its file has.
    Raises `OverflowError` for a file of more than `limit` bytes.
    """
    try:
        content = read_bytes(path, limit=limit)
        return content.decode(json.detect_encoding(content))
    except StoreError:
        raise
    except OSError as error:
        reason = error.strerror or "it is missing"
        raise InputError(f"Cannot read the {what} {path}: {reason}. Check the path.") from None
    except UnicodeError:
        raise InputError(f"The {what} {path} is not UTF-8 text. Save it as UTF-8.") from None


def read_names(path: str, what: str) -> dict[int, str]:
    """A list with a name on each line: the lines that are not blank, by their number from 1.

    They are stripped, and in Unicode's form NFC, since macOS spells accents in another way. So
    match them with a listing's names in that form, and do not open them as paths.
    """
    lines = unicodedata.normalize("NFC", read_text(path, what)).splitlines()
    return {number: name for number, line in enumerate(lines, 1) if (name := line.strip())}


def storable(text: str) -> str:
    """Text that UTF-8 can hold. A file's name may have bytes that it cannot, which are escaped."""
    return text.encode(errors="backslashreplace").decode()
