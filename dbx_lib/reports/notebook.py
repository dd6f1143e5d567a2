"""How a command's result looks as the value of a notebook cell: its text, then its pictures."""

import contextlib
import html
from base64 import b64encode
from collections.abc import Iterable
from typing import Self

from dbx_lib import storage
from dbx_lib.errors import InputError
from dbx_lib.redaction import redact


class NotebookResult:
    def _showing(self, pictures: Iterable[bytes | str]) -> Self:
        """Each picture is a PNG or JPEG file's content or path."""
        object.__setattr__(self, "_shown", list(pictures))  # not a field, so not in the JSON
        return self

    def _pictures(self) -> Iterable[bytes | str]:
        return vars(self).get("_shown", ())

    def _repr_html_(self) -> str:
        parts = [f"<pre>{html.escape(redact(str(self)))}</pre>"]
        for picture in self._pictures():
            with contextlib.suppress(OSError, InputError):  # it may never have been drawn
                content = storage.read_bytes(picture) if isinstance(picture, str) else picture
                kind = "png" if content.startswith(b"\x89PNG") else "jpeg"
                source = f"data:image/{kind};base64,{b64encode(content).decode()}"
                parts.append(f'<img style="max-width:100%" src="{source}">')
        return "".join(parts)
