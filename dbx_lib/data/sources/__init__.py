"""The formats that examples can come in: a file each, and an entry in `AnySource`."""

from dbx_lib.data.sources.arrays import Arrays
from dbx_lib.data.sources.coco import Coco
from dbx_lib.data.sources.csv import Csv
from dbx_lib.data.sources.image_folder import ImageFolder
from dbx_lib.data.sources.labelme import Labelme
from dbx_lib.data.sources.mask_folder import MaskFolder
from dbx_lib.data.sources.petastorm import Petastorm
from dbx_lib.data.sources.tables import Parquet, Table
from dbx_lib.data.sources.tfds import Tfds
from dbx_lib.data.sources.tfrecord import TFRecord
from dbx_lib.data.sources.voc import Voc
from dbx_lib.data.sources.yolo import Yolo

AnySource = (
    ImageFolder
    | MaskFolder
    | Csv
    | Coco
    | Labelme
    | Voc
    | Yolo
    | TFRecord
    | Parquet
    | Table
    | Petastorm
    | Tfds
    | Arrays
)
