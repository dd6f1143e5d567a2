"""Any text becomes a name that MLflow takes."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from mlflow.utils.validation import _validate_param

from dbx_lib.runs import side_run
from dbx_lib.runs.mlflow_store import as_name
from dbx_lib.runs.settings import MlflowSettings
from tests import runs

pytestmark = pytest.mark.short

ALLOWED = ["loss", "class_weights.cat _ dog", "system/rank_0/a-b", "é猫", ".hidden", "x" * 250]
REFUSED = [
    *("class_weights.cat & dog", "class_weights.cat + dog", "bird (young)", "a:b", "a\n", "\udcff"),
    *("", ".", "..", "../a", "/a", "a/", "a//b", "a/./b", "a/../b", "...", "x" * 251, "x" * 252),
    "猫" * 100,
]


def test_an_allowed_name_stays_and_the_others_stay_readable_and_apart():
    assert list(map(as_name, ALLOWED)) == ALLOWED
    assert len({as_name(name) for name in ALLOWED + REFUSED}) == len(ALLOWED + REFUSED)
    assert not set(map(as_name, REFUSED)) & set(REFUSED)
    # A run that is resumed by a later release must find its parameters under the same names.
    assert as_name("class_weights.cat & dog") == "class_weights.cat _ dog-9d7140d1"


@given(st.text("./ a:é\n") | st.text(max_size=300))
def test_mlflows_own_check_passes_any_text(text):
    _validate_param(as_name(text), "")


def test_a_store_takes_them_as_parameters_metrics_and_tags(tmp_path):
    names = ALLOWED + REFUSED
    with side_run.opened(MlflowSettings(tracking_uri=runs.empty_store(tmp_path)), "a", "b") as run:
        run.log(
            parameters={name: number for number, name in enumerate(names)},
            metrics=[(name, number, 0) for number, name in enumerate(names)],
        )
        for number, name in enumerate(names):
            run.tag(name, number)
        run.tag("folder", "/data/\udcff" + "x" * 9000)
    data = run.client.get_run(run.id).data
    for logged in (data.params, data.metrics, data.tags):
        assert [int(logged[as_name(name)]) for name in names] == list(range(len(names)))
    assert data.tags["folder"].startswith(r"/data/\udcffxx")
