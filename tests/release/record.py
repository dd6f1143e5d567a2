"""How `stored/` was written, at bf81887 on the stack dbr15: `python -m tests.release.record`.

Those files must never be regenerated, so this writes only the ones that are missing.
"""

import contextlib
import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import save_file

import dbx_lib
import tests.conftest  # noqa: F401 (for the tests' environment variables)
from tests import formats, runs
from tests.pictures import encode, smooth_photo, write
from tests.release import batches, paused_run
from tests.release.pinned import STORED

ROOT = Path("/tmp/run")  # a run folder records where it was made
TRACKING_URI = f"sqlite:///{ROOT}/mlflow.db"
NAMES = ("cat", "dog", "owl")
# Smaller than the image size, equal to it, and large enough to be decoded at a reduced scale.
PICTURES = (
    *(((12, 16), "png"), ((9, 11), "png"), ((20, 31), "jpg"), ((37, 26), "png")),
    *(((50, 67), "jpg"), ((12, 16), "jpg"), ((101, 135), "jpg"), ((10, 40), "png")),
    *(((45, 30), "jpg"), ((24, 32), "png"), ((17, 17), "jpg")),
)
FILES = (range(7), range(7, len(PICTURES)))


def scene(number, size):
    """Textured pixels, and a mask of three classes with some ignored pixels."""
    smooth = smooth_photo(size, number)
    noise = np.random.RandomState(number).randint(-30, 31, smooth.shape)
    mask = np.where(smooth.max(axis=-1) < 110, 255, smooth.argmax(axis=-1))
    return (smooth + noise).clip(0, 255).astype(np.uint8), mask.astype(np.uint8)


def example(number):
    size, suffix = PICTURES[number]
    pixels, mask = scene(number, size)
    options = {"format": "JPEG"} if suffix == "jpg" else {}
    if number == 8:  # stored on its side
        pixels, options["exif"] = np.rot90(pixels), Image.Exif()
        options["exif"][0x0112] = 6
    return {
        "name": f"{number:02}.{suffix}",
        "image": encode(pixels, **options),
        "classes": number % 3,
        "masks": encode(mask),
    }


def write_petastorm(folder, labels, spark):
    from petastorm import codecs
    from petastorm.etl.dataset_metadata import materialize_dataset
    from petastorm.unischema import Unischema, UnischemaField, dict_to_spark_row
    from pyspark.sql.types import IntegerType

    if labels == "masks":
        codec = codecs.CompressedImageCodec("jpeg")
        label = UnischemaField("label", np.uint8, (None, None), codecs.NdarrayCodec())
    else:
        codec = codecs.CompressedImageCodec("png")
        label = UnischemaField("label", np.int32, (), codecs.ScalarCodec(IntegerType()))
    schema = Unischema("Scenes", [UnischemaField("image", np.uint8, (None, None, 3), codec), label])

    def row(number):
        pixels, mask = scene(number, PICTURES[number][0])
        values = {"image": pixels, "label": mask if labels == "masks" else number % 3}
        return dict_to_spark_row(schema, values)

    rows = [list(map(row, numbers)) for numbers in FILES]
    partitions = spark.sparkContext.parallelize(rows, len(rows)).flatMap(list)
    with materialize_dataset(spark, f"file://{folder}", schema, row_group_size_mb=1):
        spark.createDataFrame(partitions, schema.as_spark_schema()).write.parquet(str(folder))


def write_tfds(folder, examples):
    import tensorflow_datasets as tfds

    class ReleasedScenes(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            features = {
                "image": tfds.features.Image(),
                "label": tfds.features.ClassLabel(names=NAMES),
                "mask": tfds.features.Image(shape=(None, None, 1)),
            }
            return tfds.core.DatasetInfo(
                builder=self, features=tfds.features.FeaturesDict(features)
            )

        def _split_generators(self, manager):
            return {"train": self._generate_examples()}

        def _generate_examples(self):
            for n, one in enumerate(examples):
                yield n, {"image": one["image"], "label": one["classes"], "mask": one["masks"]}

    offline = tfds.download.DownloadConfig(try_download_gcs=False)
    ReleasedScenes(data_dir=folder).download_and_prepare(download_config=offline)


def write_sources(spark):
    root, examples = ROOT / "written", [example(number) for number in range(len(PICTURES))]
    for number, one in enumerate(examples):
        write(root / "classes/image_folder" / NAMES[one["classes"]] / one["name"], one["image"])
        write(root / "masks/mask_folder/images" / one["name"], one["image"])
        write(root / "masks/mask_folder/masks" / f"{number:02}.png", one["masks"])
    for labels in batches.TASKS:
        for file, numbers in enumerate(FILES):
            rows = [
                {"number": n, "image": examples[n]["image"], "label": examples[n][labels]}
                for n in numbers
            ]
            formats.write_records(root / labels / f"tfrecord/{file}.tfrecord", rows)
            columns = {key: [row[key] for row in rows] for key in rows[0]}
            formats.write_rows(root / labels / f"parquet/{file}.parquet", columns, row_group_size=3)
        write_petastorm(root / labels / "petastorm", labels, spark)
        images, masks = zip(*(scene(n, (19, 22)) for n in range(len(PICTURES))), strict=True)
        truths = masks if labels == "masks" else [one["classes"] for one in examples]
        np.savez(root / labels / "arrays.npz", images=images, labels=truths)
    write_tfds(root / "tfds", examples)
    with tarfile.open(batches.ARCHIVE, "w:xz") as archive:
        for path in sorted(filter(Path.is_file, root.rglob("*"))):
            entry = tarfile.TarInfo(str(path.relative_to(root)))  # without an owner or a time
            entry.size = path.stat().st_size
            with path.open("rb") as content:
                archive.addfile(entry, content)


def write_paused_run():
    root = ROOT / "paused"
    for split, numbers in (("train", range(26)), ("validation", range(26, 33))):
        for number in numbers:
            pixels, mask = scene(number, (24, 32))
            write(root / split / "images" / f"{number:02}.png", pixels)
            write(root / split / "masks" / f"{number:02}.png", mask)
    save_file(paused_run.first_weights(root, TRACKING_URI), root / "first_weights.safetensors")
    shutil.rmtree(root / "fresh")
    experiment = paused_run.experiment(root, TRACKING_URI)
    dbx_lib.train(experiment, root / "run", max_steps=paused_run.PAUSE_STEP)
    unbroken = dbx_lib.train(experiment, ROOT / "unbroken")
    save_file(runs.weights_of(ROOT / "unbroken"), root / "last_weights.safetensors")
    (root / "ending.json").write_text(json.dumps(paused_run.ending(unbroken)))
    shutil.make_archive(str(paused_run.ARCHIVE.with_suffix("")), "zip", root)


def as_json(value, indent=0):
    """With each small part on one line, so that the file can be read."""
    if len(text := json.dumps(value)) <= 130 or not isinstance(value, dict):
        return text
    lines = (f"{' ' * indent} {json.dumps(k)}: {as_json(v, indent + 1)}" for k, v in value.items())
    return "{\n" + ",\n".join(lines) + f"\n{' ' * indent}}}"


def write_all(spark):
    if not batches.ARCHIVE.exists():
        write_sources(spark)
    if not paused_run.ARCHIVE.exists():
        write_paused_run()
    root = batches.unpack(ROOT / "sources")

    def by_source(describe, *more):
        return {
            f"{kind} of {labels}": describe(
                batches.source_keys(root, kind, labels, spark),
                labels,
                ROOT / describe.__name__ / kind / labels,
                *more,
            )
            for kind, labels in batches.SOURCES
        }

    descriptions = {
        "batches": lambda: by_source(batches.first_batches),
        "fingerprints": lambda: by_source(batches.fingerprint, TRACKING_URI),
    }
    for name, describe in descriptions.items():
        if not (path := STORED / f"{name}.json").exists():
            path.write_text(as_json(describe()) + "\n")


if __name__ == "__main__":
    ROOT.mkdir()
    with contextlib.ExitStack() as stack:
        stack.callback(shutil.rmtree, ROOT)
        stack.enter_context(contextlib.chdir(ROOT))
        runs.join_group_of_one(stack.enter_context(pytest.MonkeyPatch.context()))
        write_all(stack.enter_context(runs.start_spark("local[2]")))
