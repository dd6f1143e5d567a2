"""Chooses a first experiment's model and schedule."""

from dataclasses import dataclass
from typing import NamedTuple

from dbx_lib.tasks.metrics.classes import MAX_CLASSES
from dbx_lib.tools.init.readings import Keys

_DINO_SIDE, _DINO_PATCH, _CONVOLUTION_STEP = 224, 14, 16
_MANY_EXAMPLES = 5000  # from which a GPU's larger backbone has enough to learn from
_FEW_TO_VALIDATE = 500  # below this, an accuracy picks its epoch by luck
_MANY_CLASSES = 20  # for the 32 channels that a U-Net ends in
_UNEVEN = 10


@dataclass(frozen=True, kw_only=True)
class Problem:
    examples: int  # to train on
    validated: int  # 0 without validation
    classes: int
    imbalance: float  # the commonest class's examples over the rarest's, where that is known
    has_masks: bool
    has_sets: bool
    has_values: bool = False
    bands: int
    shorter_side: int  # of a typical picture
    has_gpu: bool


class Choice(NamedTuple):
    why: str
    keys: Keys  # of the experiment


class Plan(NamedTuple):
    side: int  # of a square of as many pixels as the model should get
    step: int  # of which each side should be a multiple
    choices: list[Choice]


def make_plan(problem: Problem) -> Plan:
    # Few examples come in small batches, so that an epoch still has some steps.
    largest_batch = min(8 if problem.has_masks else 32, max(4, problem.examples // 8))
    batch = max(2, min(largest_batch, problem.examples // 2))
    side, step = _DINO_SIDE, _DINO_PATCH
    if problem.bands not in (1, 3):
        largest = 128 if problem.has_masks and not problem.has_gpu else _DINO_SIDE
        side, step = min(max(64, problem.shorter_side // 32 * 32), largest), _CONVOLUTION_STEP
        choices = _for_other_bands(problem, batch)
    elif problem.has_gpu:
        side *= 2 if problem.has_masks and problem.shorter_side > 1.5 * side else 1
        choices = _fine_tuned(problem, batch)
    else:
        choices = _frozen(problem, batch)
    if problem.has_masks:
        why = "Dice gives thin and rare classes the weight that they have in the mean IoU."
        choices.append(Choice(why, {"loss": ["cross_entropy", "dice"]}))
    why = "The examples in one step, over all workers. Each worker needs at least one."
    choices.append(Choice(why, {"global_batch_size": batch}))
    choices += _for_a_gpu() if problem.has_gpu else []
    return Plan(side, step, choices + [_monitor(problem)] * bool(problem.validated))


def _model(problem: Problem, why: str, backbone: str, **keys: bool) -> Choice:
    head: Keys = {"name": backbone}
    if problem.has_masks:
        if problem.classes > _MANY_CLASSES:
            name, channels, reason = "deeplabv3plus", 128, "DeepLab is wide enough for many classes"
        else:
            name, channels, reason = "unet", 64, "A U-Net keeps thin shapes"
        head = {"name": name, "backbone": backbone}
        head |= {} if problem.has_gpu else {"head_channels": channels}
        why += f" {reason}."
    return Choice(why, {"model": head | {"weights": "pretrained"} | keys})


def _schedule(rate: float, epochs: int, **keys: float) -> Keys:
    cosine = {"name": "cosine", "warmup_epochs": round(epochs / 10, 1)}
    optimizer = {"name": "adamw", "learning_rate": rate, **keys, "schedule": cosine}
    return {"optimizer": optimizer, "epochs": epochs}


def _epochs(problem: Problem, batch: int, *, steps: int, least: int, most: int) -> int:
    """About so many steps. Huge data gets fewer than `least` epochs."""
    exact = steps * batch / problem.examples
    return min(max(least, round(exact)), most, max(2, round(100 * exact)))


def _flips(problem: Problem) -> Choice:
    if problem.has_values:
        why = (
            "Add random_flip, unless a number is a place or an angle, which a mirror would change."
        )
        return Choice(why, {"augment": []})
    why = "Remove the flip if left and right differ, as in text."
    return Choice(why, {"augment": ["random_flip"]})


def _frozen(problem: Problem, batch: int) -> list[Choice]:
    if problem.has_masks:
        schedule = _schedule(0.004, _epochs(problem, batch, steps=400, least=3, most=40))
    else:
        # A yes or no for each class pulls at the weights more weakly than a choice between them.
        rate = 0.002 if problem.has_sets else 0.0005
        schedule = _schedule(rate, _epochs(problem, batch, steps=210, least=8, most=40))
    return [
        _model(
            problem,
            "Without a GPU, a new head on DINOv2's frozen features learns the most for its time. "
            "If a GPU will train, run `init --device gpu`, which fine-tunes the backbone too.",
            "dinov2_small",
            freeze_backbone=True,
        ),
        Choice(
            "With no augmentation, each picture's features are computed once, if they fit in "
            "memory. Each core then does 300 to 500 pictures in a minute. `random_flip` may "
            "help a little, and doubles that work.",
            {"augment": []},
        ),
        Choice("Only the head learns, so it needs few steps.", schedule),
    ]


def _fine_tuned(problem: Problem, batch: int) -> list[Choice]:
    backbone = "dinov2_base" if problem.examples >= _MANY_EXAMPLES else "dinov2_small"
    epochs = _epochs(problem, batch, steps=3000, least=10, most=40)
    gentle = {"backbone_rate_factor": 0.03, "layer_decay": 0.85, "head_first_epochs": epochs // 10}
    return [
        _model(
            problem,
            f"A GPU can fine-tune DINOv2. From {_MANY_EXAMPLES:,} training examples on, init takes "
            "dinov2_base, which is four times the work. Without a GPU, run `init --device cpu`.",
            backbone,
        ),
        _flips(problem),
        Choice(
            "The backbone learns slowly, and its first blocks most slowly, so that it keeps what "
            "it knows.",
            _schedule(0.001, epochs, weight_decay=0.05, clip_norm=1, **gentle),
        ),
    ]


def _for_other_bands(problem: Problem, batch: int) -> list[Choice]:
    why = f"No backbone was pretrained on {problem.bands} bands, so all of this one learns."
    steps, least = (3000, 20) if problem.has_gpu else (500, 5)
    return [
        _model(problem, why, "resnet50" if problem.has_gpu else "resnet18"),
        _flips(problem),
        Choice(
            "This rate suits the ResNets' pretrained weights. `dbx-lib tune` can search it.",
            _schedule(0.002, _epochs(problem, batch, steps=steps, least=least, most=60)),
        ),
    ]


def _for_a_gpu() -> list[Choice]:
    half = "Half precision is quicker and needs less memory. Every GPU has float16."
    passes = (
        "If a batch does not fit in the GPU's memory, it is cut into the fewest passes that do."
    )
    copied = (
        "The next batch is copied to the GPU during a step. Add `cache: memory` here to decode "
        "each picture only once."
    )
    compiled = "XLA compiles the whole step, which takes a while at the start."
    return [
        Choice(half, {"precision": "float16"}),
        Choice(passes, {"accumulation_steps": "auto"}),
        Choice(compiled, {"xla": True}),
        Choice(copied, {"loader": {"prefetch_to_gpu": True}}),
    ]


def _monitor(problem: Problem) -> Choice:
    why, metric = "This metric picks the best epoch.", "val_accuracy"
    if problem.has_masks:
        metric = "val_miou"
    elif problem.has_values:
        metric = "val_loss"
    elif problem.validated < _FEW_TO_VALIDATE:
        why, metric = (
            f"{why} Unless it has hundreds of examples, a score is less steady.",
            "val_loss",
        )
    elif problem.has_sets and problem.classes <= MAX_CLASSES:
        metric = "val_map"
    elif problem.has_sets or problem.imbalance >= _UNEVEN:
        metric = "val_f1"
    if problem.imbalance >= _UNEVEN:
        why += (
            f" One class has {problem.imbalance:,.0f} times the examples of another. If the rare "
            "ones matter as much, add `class_weights: balanced`."
        )
    return Choice(why, {"monitor": metric})
