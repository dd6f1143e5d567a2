"""Writes the same numbered scenes in every format, each with that format's own library.

A writer takes a folder, the scenes' numbers file by file, and whether the labels are masks. It
returns what an experiment gives as its source. Scene n is of class n % 2.
"""

import functools
import itertools
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tests import stack
from tests.pictures import encode, numbered_scene, write

NAMES = ("cat", "dog")


def label_of(number, masks):
    return numbered_scene(number)[1] if masks else number % 2


def encoded(number, masks):
    label = label_of(number, masks)
    return encode(numbered_scene(number)[0]), encode(label) if masks else label


def folders(root, parts, masks):
    for number in itertools.chain(*parts):
        image, label = encoded(number, masks)
        write(root / ("images" if masks else NAMES[label]) / f"{number:03}.png", image)
        if masks:
            write(root / "masks" / f"{number:03}.png", label)
    if masks:
        return {"type": "mask_folder", "images": f"{root}/images", "masks": f"{root}/masks"}
    return {"type": "image_folder", "path": str(root)}


def sheet(root, parts, masks):
    lines = ["image,label"]
    for number in itertools.chain(*parts):
        image, label = encoded(number, masks)
        write(root / f"images/{number:03}.png", image)
        if masks:
            write(root / f"masks/{number} mask.png", label)
        lines.append(f"images/{number:03},{f'{number} mask.png' if masks else NAMES[label]}")
    return {"type": "csv", "path": str(write(root / "labels.csv", "\n".join(lines).encode()))}


def coco(root, parts, masks):
    from pycocotools.mask import encode as run_lengths

    document = {"categories": [{"id": 7, "name": "square"}], "images": [], "annotations": []}
    for number in itertools.chain(*parts):
        write(root / f"{number:03}.png", numbered_scene(number)[0])
        outline = run_lengths(np.asfortranarray(numbered_scene(number)[1]))
        outline["counts"] = outline["counts"].decode()
        image = {"id": number, "file_name": f"{number:03}.png", "height": 16, "width": 16}
        document["images"].append(image)
        document["annotations"].append(
            {"image_id": number, "category_id": 7, "segmentation": outline}
        )
    return {"type": "coco", "path": str(write(root / "all.json", json.dumps(document).encode()))}


def labelme(root, parts, masks):
    for number in itertools.chain(*parts):
        write(root / f"{number:03}.png", numbered_scene(number)[0])
        inside = np.argwhere(numbered_scene(number)[1])[:, ::-1]
        corners = [inside.max(axis=0).tolist(), inside.min(axis=0).tolist()]
        shapes = [{"label": "square", "shape_type": "rectangle", "points": corners}]
        about = {"imagePath": f"{number:03}.png", "imageHeight": 16, "imageWidth": 16}
        write(root / f"{number:03}.json", json.dumps(about | {"shapes": shapes}).encode())
    return {"type": "labelme", "path": str(root)}


def write_records(path, examples, compression=""):
    import tensorflow as tf

    def feature(value):
        if isinstance(value, bytes | str):
            return {"bytes_list": {"value": [value.encode() if isinstance(value, str) else value]}}
        values = np.ravel(value)
        return {"float_list" if values.dtype.kind == "f" else "int64_list": {"value": values}}

    path.parent.mkdir(parents=True, exist_ok=True)
    with tf.io.TFRecordWriter(str(path), compression) as writer:
        for example in examples:
            features = {key: tf.train.Feature(**feature(value)) for key, value in example.items()}
            writer.write(tf.train.Example(features={"feature": features}).SerializeToString())
    return {"type": "tfrecord", "path": str(path)}


def tfrecord(root, parts, masks, compression=""):
    for file, numbers in enumerate(parts):
        pairs = (encoded(number, masks) for number in numbers)
        examples = ({"image": image, "label": label} for image, label in pairs)
        write_records(root / f"data-{file}", examples, compression)
    return {"type": "tfrecord", "path": str(root)}


def raw_tfrecord(root, parts, masks):
    def example(number):
        label = label_of(number, masks)
        return {
            "pixels": numbered_scene(number)[0].tobytes(),
            "truth": label.tobytes() if masks else NAMES[label].encode(),
            "height": 16,
            "width": 16,
            "depth": 3,
        }

    for file, numbers in enumerate(parts):
        write_records(root / f"{file}.tfrecord", map(example, numbers))
    return {"type": "tfrecord", "path": f"{root}/*.tfrecord"} | {
        "image_key": "pixels",
        "label_key": "truth",
    }


def write_rows(path, columns, schema=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns, schema), path, **options)
    return {"type": "parquet", "path": str(path)}


def parquet(root, parts, masks, cells="binary"):
    def row(number):
        image, label = encoded(number, masks)
        if cells == "array":
            return numbered_scene(number)[0].tolist(), np.array(label_of(number, masks)).tolist()
        if cells == "path":
            write(root / (image_path := f"files/{number}.png"), image)
            if masks:
                write(root / (mask_path := f"files/{number} mask.png"), label)
            return image_path, mask_path if masks else NAMES[label]
        return image, label

    schema = pa.table([[cell] for cell in row(parts[0][0])], ["image", "label"]).schema
    for file, numbers in enumerate(parts):
        columns = list(zip(*map(row, numbers), strict=True)) or [[], []]
        write_rows(
            root / f"part-{file}.parquet", list(map(list, columns)), schema, row_group_size=9
        )
    return {"type": "parquet", "path": str(root)}


def arrays(root, parts, masks, save=None):
    numbers = list(itertools.chain(*parts))
    both = {
        "images": np.stack([numbered_scene(number)[0] for number in numbers]),
        "labels": np.stack([label_of(number, masks) for number in numbers]),
    }
    if save is None:
        return {"type": "arrays", **both}
    root.mkdir(parents=True, exist_ok=True)
    save(root / "data.npz", **both)
    return {"type": "arrays", "path": f"{root}/data.npz"}


def _session():
    from pyspark.sql import SparkSession

    return SparkSession.getActiveSession()


def delta(root, parts, masks):
    from deltalake import write_deltalake

    for turn, numbers in enumerate(filter(None, [[99], *parts])):
        images, labels = zip(*(encoded(number, masks) for number in numbers), strict=True)
        mode = "append" if turn > 1 else "overwrite"
        write_deltalake(root, pa.table({"image": images, "label": labels}), mode=mode)
    return {"type": "parquet", "path": str(root)}


def dataframe(root, parts, masks):
    rows = [[encoded(number, masks) for number in numbers] for numbers in parts]
    partitions = _session().sparkContext.parallelize(rows, len(rows)).flatMap(list)
    return partitions.toDF(f"image binary, label {'binary' if masks else 'int'}")


def table(root, parts, masks):
    name = f"scenes_{abs(hash(root))}"
    dataframe(root, parts, masks).write.option("path", str(root)).saveAsTable(name)
    return {"type": "table", "name": name}


def converter(root, parts, masks):
    from petastorm.spark import make_spark_converter

    _session().conf.set("petastorm.spark.converter.parentCacheDirUrl", f"file://{root}")
    return make_spark_converter(dataframe(root, parts, masks))


def petastorm(root, parts, masks):
    from petastorm import codecs
    from petastorm.etl.dataset_metadata import materialize_dataset
    from petastorm.unischema import Unischema, UnischemaField, dict_to_spark_row
    from pyspark.sql.types import IntegerType

    # Between them, the two tasks use all four codecs.
    if masks:
        image = codecs.CompressedNdarrayCodec()
        label = UnischemaField("label", np.uint8, (None, None), codecs.NdarrayCodec())
    else:
        image = codecs.CompressedImageCodec("png")
        label = UnischemaField("label", np.int32, (), codecs.ScalarCodec(IntegerType()))
    schema = Unischema("Scenes", [UnischemaField("image", np.uint8, (None, None, 3), image), label])

    def row(number):
        values = {"image": numbered_scene(number)[0], "label": label_of(number, masks)}
        return dict_to_spark_row(schema, values)

    spark, rows = _session(), [list(map(row, numbers)) for numbers in parts]
    partitions = spark.sparkContext.parallelize(rows, len(rows)).flatMap(list)
    with materialize_dataset(spark, f"file://{root}", schema, row_group_size_mb=1):
        spark.createDataFrame(partitions, schema.as_spark_schema()).write.parquet(str(root))
    return {"type": "petastorm", "url": f"file://{root}"}


def tfds(root, parts, masks):
    from tests import toy_pets

    name = toy_pets.write_files(root / "downloads/manual", list(itertools.chain(*parts)))
    keys = {"type": "tfds", "name": name, "split": "train", "data_dir": str(root)}
    return keys | ({"label_offset": -1} if masks else {})


WRITERS = {
    "folders": folders,
    "csv": sheet,
    "tfrecord": tfrecord,
    "tfrecord gzip": functools.partial(tfrecord, compression="GZIP"),
    "tfrecord raw": raw_tfrecord,
    "parquet": parquet,
    "parquet paths": functools.partial(parquet, cells="path"),
    "parquet arrays": functools.partial(parquet, cells="array"),
    "delta": delta,
    "dataframe": dataframe,
    "table": table,
    "petastorm": petastorm,
    "converter": converter,
    "tfds": tfds,
    "arrays": arrays,
    "npz": functools.partial(arrays, save=np.savez),
    "npz compressed": functools.partial(arrays, save=np.savez_compressed),
}
WRITERS = {name: WRITERS[name] for name in stack.available(WRITERS)}
MASK_WRITERS = {"coco": coco, "labelme": labelme}
