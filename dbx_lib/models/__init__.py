"""Model builders. A model takes pixels from 0 to 255, channels last, and returns logits."""

# These load TensorFlow only when called, so the driver can read the settings without it.
from dbx_lib.models.builders import classifier, detector, pspnet, resnet, segmenter

__all__ = ["classifier", "detector", "pspnet", "resnet", "segmenter"]
