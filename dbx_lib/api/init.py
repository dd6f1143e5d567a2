"""`dbx-lib init`."""

import io
import os
import posixpath
from typing import Literal

from dbx_lib import console, storage
from dbx_lib.config.schema import convert
from dbx_lib.driver import preparation
from dbx_lib.errors import InputError
from dbx_lib.experiment.definition import find_recipe
from dbx_lib.launch.devices import find_gpus
from dbx_lib.tools.init.study import draft_experiment

Device = Literal["auto", "cpu", "gpu"]


def init(
    data: str | os.PathLike[str],
    output: str | os.PathLike[str] = "experiment.yaml",
    *,
    masks: str | os.PathLike[str] | None = None,
    device: Device = "auto",
) -> str:
    """Look at your data, and write a commented experiment that trains on it.

    Example:
        path = dbx_lib.init("photos", "photos.yaml")

    Args:
        data: A folder, a file, a source as YAML text, or `recipe:NAME` to copy a recipe.
        output: The file to write. It must not exist yet.
        masks: The folder of the masks, if `data` is the folder of their pictures.
        device: What will train, `cpu` or `gpu`. By default, a GPU if this machine has one.

    Returns:
        The path of the new file.

    Raises:
        InputError: The data's layout is not understood, or `output` exists.
    """
    device = convert(device, Device, "device")
    path = storage.absolute(output)
    in_use = InputError(f"{path} exists, and init overwrites nothing. Give another output.")
    if storage.exists(path):
        raise in_use
    if recipe := find_recipe(data):
        content, notes = storage.read_bytes(recipe), []
    else:
        is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
        has_gpu = device == "gpu" or (device == "auto" and not is_hidden and bool(find_gpus()))
        work = storage.join(posixpath.dirname(path), "_work")
        with preparation.temporary_workspace(work) as workspace:
            draft = draft_experiment(os.fspath(data), masks, path, workspace, has_gpu=has_gpu)
        content, notes = draft.text.encode(), draft.notes
    with storage.writing_to(path):
        try:
            storage.create_file(path, io.BytesIO(content))
        except FileExistsError:  # it has appeared meanwhile
            raise in_use from None
    for note in notes:
        console.say(note)
    return path
