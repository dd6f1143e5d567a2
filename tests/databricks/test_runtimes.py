"""Each long-term runtime, by its versions. `make test-install` asks pip itself."""

import re
import tomllib

import pytest
from packaging.requirements import Requirement

from dbx_lib.tools.doctor import judge
from tests.databricks.bundle import ROOT
from tests.databricks.runtimes import HARMLESS_EXTRAS, RUNTIMES

pytestmark = pytest.mark.parametrize("runtime", RUNTIMES)


def test_its_versions_satisfy_the_wheel(runtime):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = (line for name in HARMLESS_EXTRAS for line in project["optional-dependencies"][name])
    versions = RUNTIMES[runtime]
    asked = map(Requirement, [*project["dependencies"], *extras])
    shared = [wanted for wanted in asked if wanted.name in versions]
    assert len(shared) > 10
    for wanted in shared:
        if not wanted.marker or wanted.marker.evaluate({"python_version": versions["python"]}):
            assert versions[wanted.name] in wanted.specifier, wanted


def test_doctor_passes_it_and_knows_which_upgrades_break_it(runtime):
    versions = RUNTIMES[runtime] | {"databricks runtime": runtime}
    versions["mlflow"] = versions["mlflow-skinny"]
    assert judge(versions, {}) == ([], [])
    errors, _ = judge(versions | {"numpy": "2.1.3", "protobuf": "5.29.4"}, {})
    assert len(errors) == (2 if runtime in ("15.4", "16.4") else 0)


def test_its_stack_has_its_versions(runtime):
    text = (ROOT / f"conf/pins/dbr{runtime[:2]}.txt").read_text()
    pins = dict(re.findall(r"(?m)^(\S+)==(\S+)$", text))
    versions = RUNTIMES[runtime] | {"mlflow": RUNTIMES[runtime]["mlflow-skinny"]}
    for name in ("tensorflow", "keras", "numpy", "pyarrow", "pillow", "fsspec", "mlflow"):
        assert pins[name] == versions[name], name
