"""One HTML page that needs no other file and runs no script. A user's text stays text in it."""

import functools
import io
import math
import re
from base64 import b64encode
from collections.abc import Sequence
from typing import Any, NamedTuple

import jinja2
import numpy as np
from markupsafe import Markup
from PIL import Image

from dbx_lib.portable.pictures import as_rgb
from dbx_lib.redaction import redact

# Databricks cuts a cell's output at 10 MB, and exports no notebook that is larger as a whole.
MOST_INLINE_BYTES = 3_000_000
_PICTURE = re.compile(rb'<img [^>]*src="data:[^>]*>')
_LEFT_OUT = b'<span class="note">This picture is only in the page\'s file.</span>'


class Card(NamedTuple):
    """For the macro `grid`: pictures side by side, with a title and lines of text below."""

    pictures: Sequence[str]  # from `thumbnail` or `data_uri`
    title: str
    lines: Sequence[str] = ()


class Key(NamedTuple):
    """For the macro `legend`."""

    colour: Sequence[float]  # red, green and blue, from 0 to 255
    text: str
    note: str = ""


def data_uri(content: bytes) -> str:
    """Of a PNG or JPEG file."""
    kind = "png" if content.startswith(b"\x89PNG") else "jpeg"
    return Markup(f"data:image/{kind};base64,{b64encode(content).decode()}")


def thumbnail(pixels: np.ndarray, side: int = 256) -> str:
    """A data URI of a model's input, shrunk to fit a square."""
    image = Image.fromarray(as_rgb(pixels))
    image.thumbnail((side, side))
    image.save(file := io.BytesIO(), "JPEG", quality=80, subsampling=0)
    return data_uri(file.getvalue())


def _number(value: float | None, form: str = ".3f") -> str:
    return Markup("&ndash;" if value is None or math.isnan(value) else format(value, form))


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("dbx_lib.reports"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda v: redact(v) if isinstance(v, str) and not isinstance(v, Markup) else v,
    )
    environment.filters["number"] = _number
    return environment


def render(template: str, **values: Any) -> bytes:
    """`template` is a file in templates/ that extends base.html."""
    page = _environment().get_template(template).render(values)
    return page.encode(errors="backslashreplace")  # a file's name may be in any encoding


def inline(page: bytes) -> str | None:
    """For a notebook's cell. The last pictures make room, and None is for too much text."""
    body = page[page.index(b"<body>") + len(b"<body>") : page.rindex(b"</body>")]
    room = MOST_INLINE_BYTES - len(_PICTURE.sub(_LEFT_OUT, body))
    if room < 0:
        return None

    def if_it_fits(picture: re.Match[bytes]) -> bytes:
        nonlocal room
        room -= len(picture[0])
        return picture[0] if room >= 0 else _LEFT_OUT

    return _PICTURE.sub(if_it_fits, body).decode()
