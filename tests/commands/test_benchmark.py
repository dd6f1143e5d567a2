"""The benchmarks' counts, outputs and verdicts. No test depends on how fast anything is."""

import json
import os
import threading
from pathlib import Path

import pytest
import yaml
from PIL import Image

import dbx_lib
from dbx_lib.experiment.definition import load_experiment
from dbx_lib.tools.benchmark.input import InputReport
from dbx_lib.tools.benchmark.jobs import pick
from dbx_lib.tools.benchmark.train import find_limit
from tests import runs


@pytest.fixture
def without_launching(monkeypatch):
    from dbx_lib.launch.worker import Worker

    monkeypatch.setattr("dbx_lib.launch.membership._worker", Worker())
    monkeypatch.setattr("dbx_lib.tools.benchmark.input.launch", lambda job, _: [job()])


def images_of(report):
    return [[epoch["images"] for epoch in rank["epochs"]] for rank in report.ranks]


@pytest.mark.cluster
def test_a_sweep_on_two_ranks_reports_each_and_prints_settings_that_train_takes(
    experiment, tmp_path
):
    file = runs.save_yaml(experiment | {"global_batch_size": 5}, tmp_path / "e.yaml")
    where = ["--workers", 2, "--launcher", "local", "--output", tmp_path / "out"]
    printed = runs.command_here("benchmark", "input", file, "--sweep", "--epochs", 3, *where)

    assert printed == json.loads((tmp_path / "out/input.json").read_text())
    report = InputReport(**printed)
    assert images_of(report) == [[8] * 3, [12] * 3]
    assert all(rank["import_seconds"] > 0 for rank in report.ranks)
    tried = {(trial["key"], trial["value"]) for trial in report.sweep}
    assert {("cache", "disk"), ("threads", 1), ("read_threads", 8), ("prefetch_batches", 8)} < tried
    best = yaml.safe_load(str(report))
    assert best == {"loader": report.loader}
    assert load_experiment(experiment | best).loader.cache == report.loader.get("cache")
    client, (run,) = runs.mlflow_runs(experiment)
    assert (run.info.run_id, run.info.status) == (report.mlflow_run_id, "FINISHED")
    assert runs.logged_steps(client, run, "rank_1_megabytes_per_second") == [1, 2, 3]
    assert {a.path for a in client.list_artifacts(run.info.run_id)} == {"input.json", "input.png"}
    assert Image.open(tmp_path / "out/input.png").width > 1000


@pytest.mark.parametrize("format", ["parquet", "tfrecord"])
def test_shards_are_read_from_s3_in_their_stored_order(experiment, s3, without_launching, format):
    packed = dbx_lib.pack(experiment, output=f"{s3.bucket()}/packed", format=format)
    report = dbx_lib.benchmark_input(experiment | packed, shuffle=False, max_steps=3)
    assert (report.source, images_of(report)) == (format, [[12, 12]])
    first = report.totals()[0]
    assert 100 < 1e6 * first["megabytes_per_second"] / first["images_per_second"] < 2000


def test_tfrecords_are_streamed_from_pipes_that_training_refuses(
    experiment, tmp_path, without_launching
):
    dbx_lib.pack(experiment, output=tmp_path / "packed", format="tfrecord")
    content = next(tmp_path.glob("packed/train/*.tfrecord")).read_bytes()

    def piped(name, *contents):
        for number, part in enumerate(contents):
            os.mkfifo(pipe := Path(f"{tmp_path}/{name}_{number}"))
            threading.Thread(target=pipe.write_bytes, args=[part], daemon=True).start()
        return experiment | {"train_data": {"type": "tfrecord", "path": f"{tmp_path}/{name}"}}

    report = dbx_lib.benchmark_input(piped("channel", content, 2 * content), epochs=2)
    assert images_of(report) == [[20, 44]]
    for name, part, message in (("cut", content[:-9], "after 21 record"), ("no", b"", "one batch")):
        with pytest.raises(dbx_lib.InputError, match=message):
            dbx_lib.benchmark_input(piped(name, part))
    experiment["train_data"] = {"type": "tfrecord", "path": f"{tmp_path}/channel_0"}
    with pytest.raises(dbx_lib.InputError, match="Use one worker"):
        dbx_lib.benchmark_input(experiment, workers=2)
    with pytest.raises(dbx_lib.InputError, match="is a pipe, which has no length"):
        dbx_lib.train(experiment, tmp_path / "run")


def slowly(pixels, mask, random):
    threading.Event().wait(0.25)
    return pixels, mask


@pytest.mark.cluster
def test_a_step_that_waits_for_its_data_is_blamed_on_the_input(experiment, tmp_path):
    experiment |= {"augment": [slowly], "loader": {"threads": 1}, "global_batch_size": 2}
    report = dbx_lib.benchmark_train(experiment, workers=2, launcher="local", steps=4, rounds=1)
    assert report.limit == "input" and "The limit is input" in str(report)
    assert list(report.step_seconds) == ["input", "computing", "synthetic", "real"]
    assert len(report.peak_megabytes) == 2 and Path("runs/benchmark/train.png").exists()


@pytest.mark.parametrize(
    ("seconds", "workers", "limit"),
    [
        ((1, 5, 6, 6), 2, "computing"),
        ((1, 2, 6, 6), 2, "communication"),
        ((1, 2, 6, 6), 1, "computing"),
        ((7, 5, 6, 7), 2, "input"),
        ((4, 4, 5, 11), 2, "input"),
    ],
)
def test_the_limit_is_the_largest_part(seconds, workers, limit):
    kinds = ("input", "computing", "synthetic", "real")
    assert find_limit(dict(zip(kinds, seconds, strict=True)), workers) == limit


def test_a_sweep_keeps_the_present_setting_unless_another_is_clearly_quicker():
    assert pick({2: 100, 1: 104, 4: 90}) == 2
    assert pick({2: 100, 1: 104, 4: 110}) == 4
