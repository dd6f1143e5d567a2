"""What a model can learn: a file for each task, and an entry in `AnyTask`."""

from dbx_lib.tasks.classification import Classification
from dbx_lib.tasks.detection import Detection
from dbx_lib.tasks.multilabel import Multilabel
from dbx_lib.tasks.regression import Regression
from dbx_lib.tasks.segmentation import Segmentation

AnyTask = Segmentation | Classification | Multilabel | Regression | Detection
