import pytest
import yaml

from dbx_lib.compat.yaml import MAX_DEPTH, StrictLoader

pytestmark = pytest.mark.short


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[" * (MAX_DEPTH + 2) + "]" * (MAX_DEPTH + 2), "levels deep"),
        ("&a [*a]", "contains itself"),
        ("{a: 1, a: 2}", "given twice"),
    ],
)
def test_pyyaml_still_calls_the_steps_that_we_override(text, words):
    with pytest.raises(yaml.MarkedYAMLError, match=words):
        yaml.load(text, StrictLoader)


def test_names_stay_text_for_our_loader_alone():
    text = "{yes: 007, day: 2024-01-05, count: 3}"
    assert yaml.load(text, StrictLoader) == {"yes": "007", "day": "2024-01-05", "count": 3}
    assert yaml.safe_load(text)[True] == 7
