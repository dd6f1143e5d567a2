"""A run is used, or goes on, only with the code and the rows that it was trained with."""

import dataclasses
from pathlib import Path

import pytest

import dbx_lib
from dbx_lib.config.functions import code_digest, find_function
from dbx_lib.runs.checkpoints import MANIFEST, find_checkpoint
from tests import formats, stack

CODE = """
import functools
import numpy as np

SCALE, SETTINGS = 255, {"gain": np.ones(3)}


def scaled(x, shift=0):
    return x / SCALE + shift


def build(shape, classes):
    import keras

    class Gain(keras.layers.Layer):
        def call(self, x):
            return x * SETTINGS["gain"].astype("float32")

    layers = [keras.layers.Lambda(lambda x: scaled(x)), Gain(), keras.layers.Dense(classes)]
    return keras.Sequential([keras.Input(shape), *layers])


def stock(shape, classes):
    import keras

    last = keras.layers.Dense(classes, kernel_regularizer=keras.regularizers.L2(0.01))
    return keras.Sequential([keras.Input(shape), keras.layers.Rescaling(1 / 256), last])


def added(shape, classes):
    import keras

    return keras.Model(x := keras.Input(shape), keras.layers.Dense(classes, None, True, "ones",
        "zeros", keras.regularizers.L2(0.02))(x * 0.004))


def loss(labels, logits):
    import tensorflow as tf

    return 2 * tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)


def darken(pixels, mask, random):
    return pixels // 2, mask


partly = functools.partial(scaled, shift=3)
"""


def write_code(old="", new="", path="own.py"):
    assert old in CODE
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(CODE.replace(old, new) if old else CODE)
    return str(Path(path).absolute())


def digest(name, *edit, **place):
    return code_digest(find_function(f"{write_code(*edit, **place)}:{name}", "key"))


@pytest.mark.short
def test_a_digest_follows_what_a_function_does_and_not_how_it_is_written():
    first = digest("build")
    assert digest("build", path="elsewhere/other.py") == first
    for harmless in (
        ("import functools", '"""About it."""\n# A comment.\n\nimport functools'),
        ("def build(shape, classes):", 'def build(shape, classes):\n    """A model."""\n'),
        ("Layer):\n", 'Layer):\n        """A layer."""\n\n'),
        ("lambda x: scaled(x)", "lambda pixels: scaled(\n        pixels\n    )"),
        ("pixels // 2", "pixels // 3"),
    ):
        assert digest("build", *harmless) == first, harmless
    for edit in (("255", "256"), ("ones(3)", "zeros(3)"), ("shift=0", "shift=1"), ("x *", "x +")):
        assert digest("build", *edit) != first, edit
    assert digest("partly") != digest("partly", "shift=3", "shift=4")


def test_a_digest_follows_imports_of_the_users_own_files(monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    Path("beside_it.py").write_text("def half(x):\n    return x / 2\nUNUSED = 1\n")
    edit = "    return pixels // 2", "    import beside_it\n    return beside_it.half(pixels)"
    first, module = digest("darken", *edit), __import__("beside_it")
    module.UNUSED = 2
    assert digest("darken", *edit) == first
    module.half = lambda x: x / 3
    assert digest("darken", *edit) != first


def as_first_edition(run_dir):
    """Takes from the last checkpoint the digests that earlier releases did not store."""
    last = find_checkpoint(str(Path(run_dir).absolute()), "last")
    description = dataclasses.replace(last.manifest.description, code={})
    (path := Path(run_dir, "checkpoints", last.name, MANIFEST)).unlink()
    dataclasses.replace(last.manifest, description=description).write(str(path.absolute()))


@pytest.fixture
def own(experiment, in_process):
    return experiment | {"augment": [], "epochs": 1, "steps_per_epoch": 2, "eager": True}


def test_an_edited_builder_gives_the_stored_answers_or_a_refusal(own, monkeypatch):
    builder = f"{write_code()}:build"
    result = dbx_lib.train(own | {"model": {"builder": builder}, "ema": {"decay": 0.5}}, "run")
    stored, pictures = dbx_lib.evaluate(result).metrics, own["validation_data"]["images"]

    moved = write_code("x / SCALE + shift", "shift + x * (1 / SCALE)", "moved/new.py")
    found = dbx_lib.evaluate(result, overrides=[f"model.builder={moved}:build"])
    assert found.metrics == pytest.approx(stored)

    write_code("255", "256")
    for use in (
        lambda: dbx_lib.evaluate(result),
        lambda: dbx_lib.predict(result, pictures, "predicted"),
        lambda: dbx_lib.embed(result, pictures, "embedded"),
        lambda: dbx_lib.export(result, "exported"),
        lambda: dbx_lib.register(result, "edited", threshold=99),
        lambda: dbx_lib.load_model(result, builder=builder),
    ):
        with pytest.raises(dbx_lib.InputError, match=r"own\.py:build, is not the code that"):
            use()

    as_first_edition("run")
    with pytest.raises(dbx_lib.InputError, match=r"own\.py:build, is not the code that"):
        dbx_lib.evaluate(result)
    assert dbx_lib.load_model(result, builder=f"{write_code(path='moved/same.py')}:build")
    monkeypatch.setenv("DBX_LIB_ALLOW_EDITED_CODE", "1")
    assert dbx_lib.load_model(result, builder=builder)


def test_a_builder_that_reads_another_value_is_caught_by_its_answers(own, monkeypatch):
    builder = write_code("x / SCALE", "x / int(__import__('os').environ['SCALE'])") + ":build"
    monkeypatch.setenv("SCALE", "255")
    dbx_lib.train(own := own | {"model": {"builder": builder}}, "run", max_steps=1)
    monkeypatch.setenv("SCALE", "1")
    for use in (lambda: dbx_lib.evaluate("run"), lambda: dbx_lib.train(own, "run")):
        with pytest.raises(dbx_lib.InputError, match=r"own\.py:build, is not the code that"):
            use()


def test_a_run_goes_on_with_moved_code_and_not_with_edited_code(own):
    def naming(file):
        model, loss = {"builder": f"{file}:stock"}, {"function": f"{file}:loss"}
        return own | {"model": model, "loss": loss, "augment": [{"function": f"{file}:darken"}]}

    dbx_lib.train(naming(write_code()), "run", max_steps=1)
    for name, *edit in (
        ("stock", "L2(0.01)", "L2(0.1)"),
        ("loss", "return 2 *", "return 3 *"),
        ("darken", "// 2", "// 4"),
    ):
        with pytest.raises(dbx_lib.InputError, match=rf"own\.py:{name}, is not the code that"):
            dbx_lib.train(naming(write_code(*edit)), "run")
    assert dbx_lib.train(naming(write_code("255", "1", "moved/new.py")), "run").step == 2


def test_a_run_without_digests_is_compared_with_its_stored_model(own):
    own |= {"model": {"builder": f"{write_code()}:added"}}
    dbx_lib.train(own, "paused", max_steps=1)
    as_first_edition("paused")
    for edit in (("0.004", "0.005"), ("L2(0.02)", "L2(0.2)")):
        write_code(*edit)
        with pytest.raises(dbx_lib.InputError, match=r"own\.py:added, is not the code that"):
            dbx_lib.train(own, "paused")
    write_code("255", "1")
    assert dbx_lib.train(own, "paused").step == 2


@pytest.mark.usefixtures("spark")
@pytest.mark.parametrize("name", stack.available(["dataframe", "converter"]))
def test_a_run_goes_on_with_the_same_rows_and_not_with_others(own, tmp_path, name):
    def given(*parts):
        return own | {"train_data": formats.WRITERS[name](tmp_path / "cache", parts, masks=True)}

    dbx_lib.train(given(range(8)), "run", max_steps=1)
    with pytest.raises(dbx_lib.InputError, match=r"other rows than.*run/experiment\.yaml"):
        dbx_lib.train(given(range(1, 9)), "run")
    assert dbx_lib.train(given(range(5, 8), range(5)), "run").step == 2
