import re
from importlib import resources
from unittest import mock

import jinja2
import numpy as np
import pytest

from dbx_lib.inference.records import Sample
from dbx_lib.reports import page
from dbx_lib.reports.mask_errors import draw_errors, mask_legend
from dbx_lib.reports.page import NotebookResult

TEMPLATE = """{% extends "base.html" %}{% import "macros.html" as show %}
{% block title %}{{ title }}{% endblock %}{% block content %}{{ show.grid(cards) }}{% endblock %}"""
NOISE = page.thumbnail(np.random.default_rng(0).integers(0, 256, (300, 400, 3), np.uint8))


@pytest.fixture
def render():
    environment = page._environment("dbx_lib.tools.evaluate")
    loader = jinja2.ChoiceLoader([jinja2.DictLoader({"report.html": TEMPLATE}), environment.loader])
    with mock.patch.object(environment, "loader", loader):
        yield lambda title, cards: page.render("evaluate", title=title, cards=cards)


def test_text_stays_text_and_credentials_stay_out(render):
    lines = ["</div>猫\udcff", "https://host/a.png?x=1&sig=hidden"]
    text = render("<script>", [page.Card([NOISE], '"><i>', lines)]).decode()
    assert text.count("&lt;script&gt;") == 2 and "&lt;/div&gt;猫\\udcff" in text
    assert not re.search("<script|<i>|hidden", text)
    assert "<figure>" not in render("none", []).decode()


def test_a_notebook_gets_the_page_within_a_cells_limit(render):
    few, many = (render("title", [page.Card([NOISE], "a")] * count) for count in (3, 200))
    assert len(many) > 2 * page.MOST_INLINE_BYTES
    few, many = (NotebookResult()._showing_page(one)._repr_html_() for one in (few, many))
    assert few.count("<img") == 3 and "<html" not in few and "<meta" not in few
    assert 0.9 < len(many.encode()) / page.MOST_INLINE_BYTES <= 1
    assert many.count("<img") + many.count("only in the page") == 200
    wordy = render("x " * page.MOST_INLINE_BYTES, [])
    assert NotebookResult()._showing_page(wordy)._repr_html_().startswith("<pre>")


def test_no_rule_of_the_style_reaches_outside_the_page():
    style = resources.files("dbx_lib.reports").joinpath("templates/page.css").read_text()
    selectors = ",".join(re.findall(r"([^{}]+)\{", re.sub(r"/\*.*?\*/", "", style))).split(",")
    assert {selector.split()[0] for selector in selectors} == {".dbx-lib"}


def test_only_wrong_pixels_get_the_colour_that_the_legend_gives_them():
    truth, said = np.array([[0, 2, -1]]), np.array([[0, 0, 0]])
    sample = Sample("a", 1.0, np.zeros((1, 3, 3), np.uint8), truth, said, 0)
    keys = {key.text: key.colour for key in mask_legend([sample], ["sky", "absent", "road"])}
    assert list(keys) == ["wrong pixel", "right pixel", "ignored", "sky", "road"]
    wanted = 0.65 * np.array([(0, 0, 0), keys["wrong pixel"], keys["ignored"]])
    np.testing.assert_allclose(draw_errors(sample)[0], wanted, atol=0.51)
