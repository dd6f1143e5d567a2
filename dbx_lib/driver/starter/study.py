"""Looks at a user's data, and writes a commented experiment that trains on it."""

import os
import posixpath
import re
import statistics

from dbx_lib import storage
from dbx_lib.config import document
from dbx_lib.config.schema import convert, to_plain
from dbx_lib.data.prepare.sampling import sample_positions
from dbx_lib.data.prepare.statistics import collect_statistics
from dbx_lib.data.scratch.workspace import Workspace
from dbx_lib.data.sources import AnySource
from dbx_lib.data.sources.base import Subset
from dbx_lib.data.sources.fields import MissingFieldError
from dbx_lib.driver import preparation
from dbx_lib.driver.starter.layouts import Sources, guess_sources
from dbx_lib.driver.starter.text import Facts, write_starter
from dbx_lib.errors import InputError
from dbx_lib.redaction import redact_setting


def draft_experiment(
    data: str, masks: str | os.PathLike[str] | None, workspace: Workspace
) -> bytes:
    if data.lstrip().startswith("{") and not storage.exists(data):
        source = document.expand_variables(document.parse_value(data, data))
        anchored = to_plain(convert(source, AnySource, "data"))
        guesses = [{"train_data": {key: anchored[key] for key in source}}]
        name, advice = source.get("name", "experiment"), ""
    else:
        guesses = guess_sources(
            path := storage.absolute(data), storage.absolute(masks) if masks else None
        )
        name = posixpath.splitext(posixpath.basename(path))[0]
        advice = (
            " If init has misread the layout, give it --masks DIR, or a source such as "
            f"'{{type: {guesses[0]['train_data']['type']}, ...}}' with the keys that it needs."
        )
    errors = []
    for sources in guesses:
        try:
            facts = _study(sources, workspace)
        except InputError as error:
            errors.append(error)
            continue
        name = re.sub(r"\W+", "-", name).strip("-") or "experiment"
        return write_starter(name, document.map_text(sources, redact_setting), facts).encode()
    # A guess that found its keys says more than one that did not.
    telling = next(
        (error for error in errors if not isinstance(error, MissingFieldError)), errors[0]
    )
    raise InputError(f"{telling}{advice}")


def _study(sources: Sources, workspace: Workspace) -> Facts:
    settings = convert(sources["train_data"], AnySource, "data")
    source, decoder = preparation.open_source(settings, None, workspace)
    if len(source) < 3:
        raise InputError(" ".join([*source.left_out[:1], f"There are {len(source)} examples."]))
    sample = Subset.of(source, sample_positions(source))
    stats = collect_statistics(sample, decoder, workspace.parallelizer, "a sample")
    if stats.misconfigured or not stats.sizes:
        raise InputError(stats.misconfigured or stats.unreadable[0])
    values = source.labels.distinct() if source.labels else set(stats.values)
    if len(values) < 2:
        raise InputError("The data has a single class. Give the folder that holds all of them.")
    return Facts(
        examples=len(source),
        shorter_side=statistics.median_low(map(min, stats.sizes.elements())),
        kind=decoder.coding.kind,
        values=values,
        class_names=source.class_names,
    )
