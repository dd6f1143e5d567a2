"""Building and tracing take time for each layer, so tests leave out blocks that only repeat."""

import contextlib
from unittest import mock

from dbx_lib.models.backbones import convnext, resnet, transformer


@contextlib.contextmanager
def backbones():
    """Only in this process, so a function that is launched enters it too."""
    with (
        mock.patch.dict(resnet._LAYOUTS, resnet18=((1, 1, 1, 1), 2), resnet50=((2, 1, 1, 1), 3)),
        mock.patch.dict(convnext._VARIANTS, convnext_atto=(40, (1, 1, 1, 1), "")),
        mock.patch.multiple(transformer, _BLOCKS=2, _TAPPED_EVERY=1),
    ):
        yield
