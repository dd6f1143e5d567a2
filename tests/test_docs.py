"""The manual's examples run, in the order of their page: on tiny data, in one process."""

import argparse
import inspect
import os
import re
import shlex
import shutil
from pathlib import Path
from typing import Any

import keras
import numpy as np
import pytest
import yaml

import dbx_lib
from dbx_lib import cli
from dbx_lib.cli.arguments import make_parser
from dbx_lib.config import document
from dbx_lib.experiment.definition import load_experiment
from docs import make_reference
from tests import audit_data, builders, runs, toy_pets
from tests.databricks import bundle
from tests.pictures import encode, smooth_photo, write_image_folder

ROOT = Path(__file__).parents[1]
PAGES = {file.stem: file for file in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
SMALL = ["epochs=1", "steps_per_epoch=2", "global_batch_size=2", "image_size=32", "eager=true"]
SMALL += ["reports.pictures=false"]
SHRINKING = {
    r"(workers[= ])\d+": r"\g<1>1",
    r" --launcher [\w-]+": "",
    r"--trials \d+": "--trials 1",
    r"(search=\{.*\})\)": r"\1, trials=1)",
    r"(dbx_lib\.models\..*)\)(.*)": r"\1, **{'weights': None})\2",
    r', weights="(imagenet|pretrained)"': "",
}


def blocks(page):
    return re.findall(r"(?ms)^```(\w*)\n(.*?)^```", PAGES[page].read_text())


def commands(text):
    lines = re.sub(r"\\\n|\n +", " ", text).splitlines()
    return [shlex.split(line, comments=True) for line in lines if line.startswith("dbx-lib ")]


def is_synopsis(words):
    """It has optional parts or placeholders, so only its flags can be checked."""
    return any(re.fullmatch(r"\[.*|EXPERIMENT|(RUN_)?DIR", word) for word in words)


def flags_of(parser, words):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            return flags_of(action.choices[words[0]], words[1:])
    return set(parser._option_string_actions)


@pytest.mark.parametrize("page", PAGES)
def test_what_a_page_names_exists(page):
    text = PAGES[page].read_text()
    for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", text):
        if file.endswith(".png"):
            assert (PAGES[page].parent / file).is_file()
            continue
        titles = re.findall(
            r"(?m)^#+ (.*)", ((PAGES[page].parent / file) if file else PAGES[page]).read_text()
        )
        assert anchor in {
            "",
            *(re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles),
        }
    for target in re.findall(r"(?m)(?:^|`)make ([a-z-]+)", text):
        assert f"\n{target}:" in (ROOT / "Makefile").read_text()
    for path in re.findall(r"\b(?:benchmarks|conf|jobs|notebooks)/[\w/]+\.\w+", text):
        assert (ROOT / path).exists()
    for job in re.findall(r"bundle run (\w+)", text):
        assert job in bundle.deploy()
    for words in (w for kind, body in blocks(page) if not kind for w in commands(body)):
        flags = set(re.findall(r"--[a-z0-9-]+", " ".join(words)))
        assert flags <= flags_of(make_parser(), words[1:])


@pytest.mark.parametrize(
    "text", [body for page in PAGES for kind, body in blocks(page) if kind == "yaml"]
)
def test_a_yaml_example_is_part_of_an_experiment(text, experiment, monkeypatch):
    monkeypatch.setenv("PETS", "pets")
    base = experiment | {"validation_data": None}
    for part in text.splitlines() if text.count("model:") > 1 else [text]:
        if re.search("# classification|image_folder|^model: {name: resnet50", part):
            other = {"task": "classification", "train_data": {"type": "image_folder", "path": "."}}
        else:
            other = {}
        keys = yaml.safe_load(part)
        loaded = load_experiment(base | other | keys)
        assert all(getattr(loaded, key) is not None for key in keys)


@pytest.fixture
def reader(tmp_path, monkeypatch):
    """What the pages take for granted, in the working folder and as Python's names."""
    toy_pets.write_files(tmp_path / "pets", range(4))
    write_image_folder(tmp_path / "Volumes/ml/vision/photos", 2, classes=[""])
    monkeypatch.setenv("PETS", str(tmp_path / "pets"))
    monkeypatch.setenv("DBX_LIB_MOUNT_ROOT", str(tmp_path))
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    shutil.copytree(ROOT / "conf", "conf")
    experiment = runs.tiny_experiment(tmp_path, "without_dropout")
    runs.save_yaml(experiment | {"test_data": experiment["train_data"]}, Path("pets.yaml"))

    def apply_and_shrink(plain, overrides, apply=document.apply_overrides):
        is_built_in = plain["model"].get("name") in ("pspnet", "unet", "resnet18")
        untrained = ["model.weights=null", "model.freeze_backbone=false", "model.width=0.125"]
        apply(plain, [*overrides, *SMALL, *untrained * is_built_in])

    def build_compiled_model():
        model = builders.smooth((128, 128, 3), 2)
        model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        return model

    monkeypatch.setattr(document, "apply_overrides", apply_and_shrink)
    source = runs.write_mask_folder(tmp_path / "many", 64)
    return {
        "dbx_lib": dbx_lib,
        "keras": keras,
        "run_dir": "run",
        "log_path": "log.csv",
        "train_source": source,
        "validation_source": source,
        "x": np.ones((4, 1)),
        "y": np.ones((4, 1)),
        "build_model": lambda: keras.Sequential([keras.layers.Dense(1)]),
        "build_compiled_model": build_compiled_model,
    }


def run_examples(page, names, leaving_out=()):
    count = 0
    for kind, body in blocks(page):
        for pattern, replacement in SHRINKING.items():
            body = re.sub(pattern, replacement, body)
        if kind == "python":
            exec(body, names)
            count += 1
        for words in commands(body) if not kind else ():
            if not is_synopsis(words) and words[1] not in leaving_out:
                cli.main([os.path.expandvars(word) for word in words[1:]])
                count += 1
    assert count
    return names


def test_the_reference_is_current_and_explains_every_key_argument_and_flag():
    for path, text in make_reference.pages().items():
        assert path.read_text(encoding="utf-8") == text, "Run `make reference`."
        assert not [row for row in text.splitlines() if row.endswith("|  |")]
    text = make_reference.pages()[make_reference.FOLDER / "python.md"]
    for module in (dbx_lib, dbx_lib.models, dbx_lib.data):
        for name in (n for n in module.__all__ if inspect.isfunction(getattr(module, n))):
            section = text.split(f"## {module.__name__}.{name}\n")[1].split("\n## ")[0]
            signature = inspect.signature(getattr(module, name))
            assert [key for key in signature.parameters if f"`{key}`" not in section] == [], name
            assert "```python" in section and "**Returns:**" in section, name
            assert signature.return_annotation not in (Any, signature.empty), name


@pytest.mark.slow
def test_readme(reader, in_process, monkeypatch):
    small = f"--backbone resnet18 --weights {audit_data.random_weights()} --image-size 32"
    monkeypatch.setitem(SHRINKING, r"(dbx-lib audit .*)", rf"\1 {small}")
    names = run_examples("README", reader, leaving_out=["demo"])
    assert names["model"].output_shape == (None, 32, 32, 3)
    assert len(list(Path("runs/masks/overlays").iterdir())) == 6


@pytest.mark.slow
def test_data_experiments_and_launchers(reader, in_process):
    for page in ("preparing-data", "experiments", "launchers", "own-loop"):
        run_examples(page, reader)
    assert load_experiment("first.yaml").task.num_classes == 2
    assert Path("packed/train/_dbx_lib.json").exists()
    assert len(reader["histories"][0]["loss"]) == 3


def test_runs_training_and_moving(reader, in_process, capsys):
    for page in ("runs", "training", "from-horovod"):
        run_examples(page, reader)
    assert reader["scores"]["val_examples"] == 22
    assert "val_loss" in Path("log.csv").read_text()
    own = yaml.safe_load(Path("pets.yaml").read_text()) | {"loss": reader["squared_error"]}
    assert dbx_lib.train(own, "own").status == "finished"
    assert re.search("(?s)Paused at step 1.*Finished at step 2", capsys.readouterr().out)
    for page in ("evaluation", "comparing"):
        run_examples(page, reader)
    assert reader["comparison"].keys.keys() == {"optimizer.learning_rate"}
    assert Path("runs/report/report.html").exists()


@pytest.mark.slow
def test_models_and_augmentation(reader, in_process):
    for page in ("models", "augmentation"):
        run_examples(page, reader)
    own = {"model": {"builder": reader["build"]}, "augment": [reader["add_noise"]]}
    result = dbx_lib.train(yaml.safe_load(Path("pets.yaml").read_text()) | own, "run")
    assert result.status == "finished"


@pytest.mark.slow
def test_audit_and_embeddings(reader, in_process, monkeypatch):
    own = yaml.safe_load(Path("pets.yaml").read_text()) | {"test_data": None}
    dbx_lib.train(runs.save_yaml(own, Path("pets.yaml")), "runs/pets")
    small = f" --weights {audit_data.random_weights()} --image-size 32"
    monkeypatch.setitem(SHRINKING, r"(dbx-lib audit .*)", rf"\1 --backbone resnet18{small}")
    monkeypatch.setitem(SHRINKING, r"embed dinov2_small(.*)", rf"embed resnet18\1{small}")
    monkeypatch.setitem(SHRINKING, r".*spark\.table.*\n.*", "")  # test_embed.py starts Spark
    write_image_folder(Path("photos"), 2)
    run_examples("audit", reader)
    assert Path("runs/masks-audit/labels.csv").exists()
    assert run_examples("embeddings", reader)["vectors"].shape == (2, 512)


@pytest.mark.cluster
def test_extending(reader):
    """On a copy of the package, since the page changes its tables."""
    shutil.copytree(ROOT / "dbx_lib", "dbx_lib")
    for body in (body for kind, body in blocks("extending") if kind == "python"):
        title, *lines = body.splitlines()
        if not (file := Path(title.removeprefix("# "))).exists():
            file.write_text(body)
            continue
        table, _, entries = lines[-1].partition(" = ")
        text = file.read_text()
        (old,) = re.findall(rf"(?ms)^{table}\b[^=]*= (\{{.*?\}}|[^\n]*)", text)
        spread = {"{": "**", "(": "*"}.get(entries[0], "")
        text = text.replace(f"= {old}", "= " + entries.replace("...", spread + old))
        file.write_text(text.replace("\nfrom ", f"\n{lines[0]}\nfrom ", 1))
    (words,) = commands(blocks("extending")[0][1])
    small = [f"--set={change}" for change in SMALL]
    result = runs.Command(*words[1:], *small, PYTHONPATH=os.getcwd()).finish()
    assert 0 < result["metrics"]["val_confidence"] == result["best"]["value"] < 1
    assert "stage3/kernel" in runs.weights_of("runs/extended")


def test_tuning_and_serving(reader, spark, tmp_path, monkeypatch):
    import mlflow

    run_examples("tuning", reader)
    dbx_lib.register(run_dir := reader["search"].best["run_dir"], "pets", alias="champion")
    shutil.copytree(run_dir, "runs/pets")
    monkeypatch.setitem(SHRINKING, '"/Volumes', f'"{tmp_path}/Volumes')  # for Spark's own reader
    monkeypatch.setitem(SHRINKING, r"ml\.vision\.", "default.")
    Path("cat.jpg").write_bytes(encode(smooth_photo((20, 30), 0), "JPEG"))
    names = run_examples("serving", reader | {"spark": spark, "mlflow": mlflow, "run_dir": run_dir})
    assert Path("runs/export/export-1.json").exists()
    np.testing.assert_allclose(names["logits"], names["same_logits"], atol=1e-4)
    assert spark.table("default.scored").where("error IS NULL").count() == 2
    assert [row.found.error for row in names["found"].collect()] == ["", ""]
