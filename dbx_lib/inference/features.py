"""The models whose features `embed` gives: a run's, or a pretrained backbone's."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from dbx_lib.data.augment import RandomCrop, find_crop
from dbx_lib.data.augment.geometry import RandomResizedCrop
from dbx_lib.data.loading.settings import LoaderSettings
from dbx_lib.errors import InputError
from dbx_lib.inference.trained import TrainedModel
from dbx_lib.models.base import Weights
from dbx_lib.models.builders import build_with_maps
from dbx_lib.models.heads.classifier import Classifier
from dbx_lib.models.settings import Custom
from dbx_lib.portable.scaling import Scaling
from dbx_lib.specs import ImageSpec, Size

BACKBONE_SIDE = 224


@dataclass(frozen=True, kw_only=True)
class Features:
    """What a model is given. Describing one needs no TensorFlow."""

    title: str
    key: Hashable  # the same for the same features
    size: Size
    scaling: Scaling = field(default_factory=Scaling)
    crop: RandomCrop | RandomResizedCrop | None = None
    is_windowed: bool = False  # whether a picture keeps its scale, and its windows are averaged
    enlarges_sharply: bool = False
    precision: str = "float32"  # on a GPU
    loader: LoaderSettings = field(default_factory=LoaderSettings)
    run_dir: str | None = None  # which a worker must see

    @property
    def image(self) -> ImageSpec:
        return ImageSpec.of(self.scaling)

    def open(self, precision: str) -> Any:
        """A Keras model from pictures to features, which may still be a map."""
        raise TypeError(f"{type(self).__name__} does not define open().")


@dataclass(frozen=True, kw_only=True)
class BackboneFeatures(Features):
    settings: Classifier
    weights: Weights | None  # fetched by the driver, since a worker may have no internet
    enlarges_sharply: bool = True

    def open(self, precision: str) -> Any:
        import keras

        model, maps = build_with_maps(self.settings, self.image.shape(self.size), 2, self.weights)
        return keras.Model(model.inputs[0], maps[-1])


@dataclass(frozen=True, kw_only=True)
class RunFeatures(Features):
    trained: TrainedModel

    @classmethod
    def of(cls, trained: TrainedModel) -> "RunFeatures":
        experiment, checkpoint = trained.experiment, trained.checkpoint
        crop, per_pixel = find_crop(experiment.augment), trained.task.target.per_pixel
        return cls(
            trained=trained,
            title=checkpoint.name,
            key=(checkpoint.run_dir, checkpoint.name, experiment.precision, crop),
            size=experiment.height_width,
            scaling=trained.scaling,
            crop=None if per_pixel else crop,
            is_windowed=per_pixel and bool(experiment.tiles or isinstance(crop, RandomCrop)),
            precision=experiment.precision,
            loader=experiment.loader,
            run_dir=checkpoint.run_dir,
        )

    def open(self, precision: str) -> Any:
        import keras

        from dbx_lib.inference.stored_model import load_weights
        from dbx_lib.models.saving import computing_in, main_model

        trained, settings = self.trained, self.trained.experiment.model
        if isinstance(settings, Custom):
            return _before_last_layer(trained.open(precision))
        # A stored architecture does not say where its backbone ends, so it is built again.
        shape, classes = self.image.shape(self.size), len(trained.class_names)
        with computing_in(precision):
            whole, maps = build_with_maps(settings, shape, classes, None)
        load_weights(main_model(whole), trained.checkpoint)
        return keras.Model(whole.inputs[0], maps[-1])


def _before_last_layer(model: Any) -> Any:
    import keras

    last = [layer for layer in model.layers if layer.weights][-1:]
    if not (
        isinstance(model, keras.Function | keras.Sequential)
        and last
        and isinstance(last[0], keras.layers.Dense | keras.layers.Conv2D)
    ):
        raise InputError(
            "The features of your own model are what its last Dense or Conv2D layer takes, and "
            "this one shows none. Build it with keras.Model(inputs, outputs) and such a last "
            "layer, or embed with a backbone's name."
        )
    return keras.Model(model.inputs[0], last[0].input)
