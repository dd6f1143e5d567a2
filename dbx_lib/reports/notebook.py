"""How a command's result looks as the value of a notebook cell: a page, or text and pictures."""

import contextlib
import html
from collections.abc import Iterable
from typing import Self

from dbx_lib import storage
from dbx_lib.errors import InputError
from dbx_lib.redaction import redact
from dbx_lib.reports.page import data_uri, inline


class NotebookResult:
    def _showing(self, pictures: Iterable[bytes | str]) -> Self:
        """Each picture is a PNG or JPEG file's content or path."""
        object.__setattr__(self, "_shown", list(pictures))  # not a field, so not in the JSON
        return self

    def _showing_page(self, page: bytes | None) -> Self:
        """One that `page.render` made. It takes the place of the text and the pictures."""
        object.__setattr__(self, "_page", page)
        return self

    def _pictures(self) -> Iterable[bytes | str]:
        return vars(self).get("_shown", ())

    def _repr_html_(self) -> str:
        if (page := vars(self).get("_page")) and (shown := inline(page)):
            return shown
        parts = [f"<pre>{html.escape(redact(str(self)))}</pre>"]
        for picture in self._pictures():
            with contextlib.suppress(OSError, InputError):  # it may never have been drawn
                content = storage.read_bytes(picture) if isinstance(picture, str) else picture
                parts.append(f'<img style="max-width:100%" src="{data_uri(content)}">')
        return "".join(parts)
