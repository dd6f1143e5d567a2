"""The long-term ML runtimes' versions of the packages that dbx-lib or its extras can ask for."""

import csv

from tests.databricks.bundle import ROOT

with (ROOT / "conf/pins/runtimes.csv").open() as _file:
    _ROWS = list(csv.DictReader(_file))
RUNTIMES = {
    name: {row["package"]: row[name] for row in _ROWS if row[name]} for name in list(_ROWS[0])[1:]
}
# The extras that replace none of them.
HARMLESS_EXTRAS = ("audit", "tune", "coco", "dicom", "s3", "azure", "onnx")
