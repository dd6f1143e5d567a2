from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import pytest

from dbx_lib.config.schema import Count, Positive, Settings, convert, flatten, to_plain
from dbx_lib.errors import InputError


@dataclass(frozen=True, kw_only=True)
class Circle(Settings):
    radius: Positive = 1.0
    name: Literal["circle"] = "circle"


@dataclass(frozen=True, kw_only=True)
class Square(Settings):
    name: Literal["square"] = "square"
    side: Count


@dataclass(frozen=True, kw_only=True)
class Frame(Settings):
    width: Positive = 1.0


@dataclass(frozen=True, kw_only=True)
class Drawing(Settings):
    shapes: tuple[Circle | Square, ...] = ()
    frame: Frame = field(default_factory=Frame)
    size: Count | tuple[Count, Count] = 1
    filled: bool = False
    title: str | None = None
    colors: dict[int, int] = field(default_factory=dict)


def test_text_and_numpy_numbers_become_the_annotated_types():
    plain = {
        "shapes": ["circle", {"name": "square", "side": "3"}],
        "frame": {"width": "1e-3"},
        "size": [np.int64(2), 4.0],
        "filled": "True",
        "title": "",
        "colors": {"255": 1},
    }
    drawing = convert(plain, Drawing, "")
    assert drawing.shapes == (Circle(), Square(side=3))
    assert (drawing.frame.width, drawing.filled, drawing.title) == (0.001, True, None)
    assert repr(drawing.size) == "(2, 4)" and drawing.colors == {255: 1}
    assert convert(to_plain(drawing), Drawing, "") == drawing == Drawing(**plain)


def test_a_key_with_nothing_under_it_is_empty():
    assert convert({"shapes": None, "frame": None, "colors": None}, Drawing, "") == Drawing()


@pytest.mark.parametrize(
    ("plain", "message"),
    [
        ({"titel": "a"}, "Unknown key 'titel'. Did you mean 'title'?"),
        ({"width": 2}, "Unknown key 'width'. It belongs under 'frame'."),
        ({"shapes": ["sqare"]}, "shapes.0.name cannot be 'sqare'. Did you mean 'square'?"),
        ({"shapes": [{"side": 2}]}, "shapes.0 needs a 'name'. Use one of: circle, square."),
        ({"shapes": ["square"]}, "Add the required key shapes.0.side."),
        ({"shapes": "circle"}, "shapes must be a list in square brackets, not 'circle'."),
        ({"frame": {"width": 0}}, "frame.width must be more than 0, not 0.0."),
        ({"frame": {"width": "nan"}}, "frame.width must be a number, not 'nan'."),
        ({"size": 2.5}, "size must be a whole number, not 2.5."),
        ({"size": True}, "size must be a whole number, not True."),
        ({"size": [1, 2, 3]}, "size must have 2 entries, not [1, 2, 3]."),
        ({"filled": 2}, "filled must be true or false, not 2."),
    ],
)
def test_a_wrong_value_is_named_by_its_dotted_key(plain, message):
    with pytest.raises(InputError) as error:
        convert(plain, Drawing, "")
    assert str(error.value) == message


def test_a_dataclass_made_in_python_is_checked_too():
    with pytest.raises(InputError, match="side must be 1 or more"):
        Square(side=0)


def test_flatten_keeps_lists_and_empty_mappings():
    assert flatten({"a": {"b": {"c": [1]}, "d": {}}}) == {"a.b.c": [1], "a.d": {}}
