"""What `check` says of data that would train, but perhaps not as the user means it.

A doubt rests on how the data looks, whatever the cause, and keeps it from being called ready. A
warning is of something that is often meant.
"""

import statistics
from collections import Counter
from collections.abc import Callable, Iterator

from dbx_lib.data.augment import describe_colour_steps, find_crop
from dbx_lib.data.prepare.looks import FLAT_LEVELS, PHOTO, SURELY_MASK, Look, edge_values
from dbx_lib.data.prepare.statistics import Statistics
from dbx_lib.data.sources.tiles import Tiles
from dbx_lib.data.split import Split
from dbx_lib.data.stated import split_named
from dbx_lib.experiment.definition import Experiment
from dbx_lib.models.heads.classifier import ClassifierHead
from dbx_lib.specs import IGNORED
from dbx_lib.targets.cells import is_structure
from dbx_lib.targets.classes import ClassTarget, find_joined_name
from dbx_lib.targets.index import NO_DATA, list_values

_MOST_SHRINKING, _MOST_SQUEEZING = 8, 1.5
# Shares of the pictures. Many tiles of a scene are flat by nature.
_MOST_BLACK, _MOST_FLATTENED, _NEARLY_ALL, _MOST_LIKE_MASKS, _LEAST_PHOTOS = (
    0.2,
    0.02,
    0.9,
    0.05,
    0.2,
)
_DARK = 24  # of 255
_MOST_BRIGHTNESS_RATIO, _MOST_EDGE_CLASSES, _LEAST_LONELY_CLASSES = 3, 8, 20


def find_doubts(split: Split, stats: Statistics) -> Iterator[str]:
    if stats.looks:
        yield from _doubt_pictures(stats, are_tiles=isinstance(split.source, Tiles))
    if isinstance(target := split.target, ClassTarget):
        yield from _doubt_classes(split, stats)
        if target.per_pixel:
            yield from _doubt_masks(target, stats)


def _doubt_pictures(stats: Statistics, *, are_tiles: bool) -> Iterator[str]:
    def those(test: Callable[[Look], bool]) -> tuple[float, str]:
        """Their share, and how to tell of them."""
        looks = [*filter(test, stats.looks)]
        count, total = sum(stats.looks[look] for look in looks), stats.looks.total()
        first = stats.lookers[looks[0]] if looks else ""
        return count / total, f"{count:,} of {total:,} pictures, such as {first},"

    # Plain pictures of many shades can be told apart, and so can a few among varied ones.
    levels = [look.brightest for look in stats.looks if look.is_flat] or [0]
    flat, dark = those(lambda k: k.is_flat), those(lambda k: k.is_flat and k.brightest < _DARK)
    deep = those(lambda k: k.is_flat and k.brightest < _DARK and k.storage != "uint8")
    is_lost = flat[0] > _NEARLY_ALL and max(levels) - min(levels) < FLAT_LEVELS
    if is_lost or (not are_tiles and (deep[0] > _MOST_FLATTENED or dark[0] > _MOST_BLACK)):
        yield (
            f"{flat[1]} are nearly flat as the model gets them. Correct pixel_range, or store "
            "all pictures on one scale. If they are blank, remove them."
        )
    peaks: dict[str, list[int]] = {}
    for look in stats.looks.elements():
        peaks.setdefault(look.storage, []).append(max(1, look.brightest))
    usual = {storage: statistics.median(own) for storage, own in peaks.items()}
    dim, bright = min(usual, key=usual.__getitem__), max(usual, key=usual.__getitem__)
    if usual[bright] > _MOST_BRIGHTNESS_RATIO * usual[dim]:
        yield (
            f"{those(lambda look: look.storage == dim)[1]} are stored as {dim} and reach about "
            f"{usual[dim]:.0f} of 255, while those of {bright} reach {usual[bright]:.0f}. The "
            "model would learn how they are stored. Store all pictures on one scale."
        )
    masks, photos = (
        those(lambda k: k.plainness >= SURELY_MASK),
        those(lambda k: k.plainness < PHOTO),
    )
    if not are_tiles and masks[0] > _MOST_LIKE_MASKS and photos[0] > _LEAST_PHOTOS:
        yield (
            f"{masks[1]} look like masks or blank frames, among photos. If they are masks, read "
            "them with a mask_folder, or let `dbx-lib init` do so."
        )


def _doubt_masks(target: ClassTarget, stats: Statistics) -> Iterator[str]:
    pixels, inner = Counter[int](), Counter[int]()
    for value, count in stats.values.items():
        if (label := target.class_of(value)) not in (None, IGNORED):
            pixels[label or 0] += count
            inner[label or 0] += stats.inner[value]
    edges = edge_values(pixels, inner)
    if len(edges) >= _MOST_EDGE_CLASSES and 2 * len(edges) > len(pixels):
        yield (
            f"{len(edges):,} of {len(pixels):,} classes hold only pixels on edges, so the masks "
            "seem to be smoothed. Give the source snap: true and the true values, such as "
            "label_map: {0: 0, 255: 1}."
        )
    ignored = [
        v for v in stats.values if target.class_of(v) == IGNORED and v not in target.label_map
    ]
    lost = sum(stats.values[value] for value in ignored if value != NO_DATA)
    background = max(pixels.values(), default=0)
    if lost > pixels.total() - background:
        yield (
            f"The masks have more ignored pixels ({lost:,}) than pixels of all classes but the "
            f"commonest. If {list_values({*ignored} - {NO_DATA})} is a class, give it one in "
            f"label_map. If it is to be ignored, map it to {target.ignore_label} there."
        )
    elif (
        binary := stats.pairs[0, 255]
    ) > _MOST_LIKE_MASKS * stats.sizes.total() and 255 in ignored:
        yield (
            f"{binary:,} masks hold only 0 and 255, which is ignored. If white is their "
            "foreground, give it a class in label_map, and otherwise map it to 255 there."
        )
    if stats.values[NO_DATA] > pixels.total():
        yield (
            f"Most of the masks' pixels are no-data, as in {stats.holders[NO_DATA]}, "
            "and are ignored. If that value is the background, list it in label_map."
        )


def _doubt_classes(split: Split, stats: Statistics) -> Iterator[str]:
    names = split.source.class_names or ()
    if listed := next(filter(is_structure, names), None) or find_joined_name(names):
        yield (
            f"The class {listed[:80]!r} looks like a list. If it means several classes, use task: "
            "multilabel, with a label_separator where the cells need one."
        )
    if len({*filter(None, map(split_named, names))}) > 1 and len(names) < 8:
        yield f"The classes {', '.join(names)} look like splits. Give each split its own source."
    lonely = sum(count == 1 for count in stats.values.values())
    is_told = split.target.is_spatial or split.target.label_map
    if not is_told and lonely >= _LEAST_LONELY_CLASSES and 2 * lonely > len(split):
        yield (
            f"{lonely:,} of {len(split):,} pictures are the only ones of their class, so the "
            "labels look like names or amounts. Check the label's column, or add pictures."
        )


def find_warnings(split: Split, stats: Statistics) -> Iterator[str]:
    for doubt, name in stats.doubts.items():
        yield f"{name} {doubt} ({stats.doubt_counts[doubt]:,} example(s) are so.)"
    yield from (doubt for doubt in split.doubts if not doubt.endswith(tuple(stats.doubts)))


def warn_of_framing(experiment: Experiment, train: Split, stats: Statistics) -> Iterator[str]:
    """What resizing and augmenting do to the training pictures."""
    if note := describe_colour_steps(experiment.augment, train.image.bands):
        yield note
    crop, (height, width) = find_crop(experiment.augment), experiment.height_width
    if experiment.framing.keeps_scale or not stats.sizes:
        return
    shrinking = statistics.median(min(h / height, w / width) for h, w in stats.sizes.elements())
    if train.target.is_spatial and shrinking > _MOST_SHRINKING:
        yield (
            f"The pictures are shrunk {shrinking:.0f} times to image_size, so small objects "
            "vanish. If they are large scenes, set tiles: true."
        )
    if isinstance(model := experiment.model, ClassifierHead) and model.enlarge_to:
        larger = sum(count for (h, w), count in stats.sizes.items() if h > height or w > width)
        if larger:
            yield (
                f"{larger:,} picture(s) are shrunk to image_size before the model enlarges them. "
                "To keep their detail, give image_size the value of enlarge_to, and remove that."
            )
    squeezing = statistics.median(w / h / (width / height) for h, w in stats.sizes.elements())
    if crop is None and (most := max(squeezing, 1 / squeezing)) > _MOST_SQUEEZING:
        yield (
            f"image_size squeezes the pictures {most:.1f} times in one direction. To keep their "
            "aspect, give it as [height, width]."
        )
