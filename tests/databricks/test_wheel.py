"""What the wheel holds and asks for. `make test-install` installs it with its dependencies."""

import os
import subprocess
import sys
from importlib import metadata

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import dbx_lib
from dbx_lib import extras
from tests.databricks.bundle import ROOT


def test_it_holds_all_the_source_and_the_recipes(installed_wheel):
    def files(folder, *patterns):
        return {str(file.relative_to(folder)) for p in patterns for file in folder.rglob(p)}

    wanted = files(ROOT / "dbx_lib", "*.py") | {"py.typed"}
    wanted |= {f"recipes/{name}" for name in files(ROOT / "conf", "*.yaml")}
    assert files(installed_wheel / "dbx_lib", "*.py", "*.yaml", "*.typed", "*.txt") == wanted

    command = [
        sys.executable,
        "-m",
        "dbx_lib",
        "init",
        "recipe:cifar10_small",
        "--output",
        "a.yaml",
    ]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": str(installed_wheel)}, check=True)
    with open("a.yaml") as copy:
        assert copy.read() == (ROOT / "conf/cifar10_small.yaml").read_text()


def test_it_has_the_templates_of_the_pages(installed_wheel):
    shipped, own = (
        {
            f.relative_to(root)
            for f in (root / "dbx_lib").rglob("*")
            if f.suffix in (".html", ".css")
        }
        for root in (installed_wheel, ROOT)
    )
    assert shipped == own and {file.name for file in own} > {"base.html", "page.css", "report.html"}


def test_it_brings_no_second_spark_mlflow_or_tensorflow(installed_wheel):
    (wheel,) = metadata.distributions(name="dbx-lib", path=[str(installed_wheel)])
    asked = map(Requirement, wheel.requires)
    always = {canonicalize_name(wanted.name) for wanted in asked if not wanted.marker}
    assert "pyyaml" in always
    assert not {n for n in always if n.startswith(("pyspark", "mlflow", "tensorflow", "horovod"))}
    offered = set(wheel.metadata.get_all("Provides-Extra"))
    assert {extra for _, extra in extras._EXTRAS.values()} <= offered


@pytest.mark.short
def test_the_stacks_versions_satisfy_it(installed_wheel):
    """Two of the stacks have a runtime's versions, which pip then has no reason to replace."""
    (wheel,) = metadata.distributions(name="dbx-lib", path=[str(installed_wheel)])
    chosen = ("local", "spark", "s3", "tune", "tfds", "coco", "tiff", "dicom")
    for wanted in map(Requirement, wheel.requires):
        if not wanted.marker or any(wanted.marker.evaluate({"extra": name}) for name in chosen):
            assert metadata.version(wanted.name) in wanted.specifier, wanted


@pytest.mark.parametrize(
    ("module", "extra", "call"),
    [
        ("tensorflow", "local", lambda e: dbx_lib.train(e, "run")),
        ("mlflow", "local", lambda e: dbx_lib.register("run", "name")),
        ("sklearn", "local", lambda e: dbx_lib.sample_data("digits")),
        ("optuna", "tune", lambda e: dbx_lib.tune(e, "run", search={"seed": [1, 2]})),
        ("pyspark", "spark", lambda e: dbx_lib.run(print, launcher="spark-barrier")),
        ("horovod", "horovod", lambda e: dbx_lib.run(print, launcher="horovod-spark")),
        (
            "tensorflow_datasets",
            "tfds",
            lambda e: dbx_lib.pack(e | {"train_data": {"type": "tfds", "name": "mnist"}}, "packed"),
        ),
    ],
)
def test_a_missing_package_names_its_extra(module, extra, call, experiment, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(dbx_lib.InputError, match=rf"dbx-lib\[{extra}\]"):
        call(experiment)
