import pytest

from dbx_lib.experiment.changes import describe_changes
from dbx_lib.experiment.definition import load_experiment, stored_experiment, to_record
from dbx_lib.runs.records import RunDescription
from dbx_lib.specs import Framing


def stored(plain, *overrides, content="abc"):
    record = to_record(load_experiment(plain, overrides))
    data = {"train_data": {"examples": 50, "content": content}}
    return RunDescription(experiment=record, data=data)


@pytest.mark.parametrize(
    "override",
    ["epochs=9", "name=b", "checkpoint.keep=1", "mlflow.experiment=b", "train_data.images=/moved"],
)
def test_what_leaves_past_steps_alone_may_change(plain, override):
    assert describe_changes(stored(plain), stored(plain, override)) == []


@pytest.mark.parametrize(
    ("override", "line"),
    [
        ("optimizer.learning_rate=0.1", "optimizer.learning_rate: 0.01 -> 0.1"),
        ("global_batch_size=4", "global_batch_size: 8 -> 4"),
        ("image_size=[32, 48]", "image_size: [32, 32] -> [32, 48]"),
        ("train_data.label_offset=-1", "train_data.label_offset: 0 -> -1"),
        ("validation_fraction=0.1", "validation_fraction: None -> 0.1"),
    ],
)
def test_any_other_change_is_described(plain, override, line):
    assert describe_changes(stored(plain), stored(plain, override)) == [line]


def test_other_data_is_a_change(plain):
    changes = describe_changes(stored(plain), stored(plain, content="xyz"))
    assert changes == ["train_data.content: abc -> xyz"]


def test_a_record_from_before_a_key_existed_still_matches(plain):
    old = stored(plain)
    del old.experiment["optimizer"]["nesterov"]
    assert describe_changes(old, stored(plain)) == []


def test_a_builder_may_move_from_a_file_into_a_notebook(plain):
    in_file = stored(plain | {"model": {"builder": "nets.py:build"}})
    assert describe_changes(in_file, stored(plain | {"model": {"builder": lambda: 0}})) == []


def test_a_run_sees_pictures_as_it_stored_unless_it_is_told_otherwise():
    plain = {"task": "classification", "model": "resnet18", "image_size": 2, "epochs": 3}
    plain |= {"train_data": {"type": "image_folder", "path": "unused"}, "optimizer": "sgd"}
    record = to_record(load_experiment(plain | {"global_batch_size": 2}))
    kept = Framing(kind="resized_centre", centre_share=0.5)
    description = RunDescription(experiment=record, edition=2, framing=kept)
    assert stored_experiment(description, ["epochs=4"]).framing == kept
    assert stored_experiment(description, ["augment=[random_crop]"]).framing.kind == "centre"
    assert stored_experiment(RunDescription(experiment=record)).framing == Framing()
