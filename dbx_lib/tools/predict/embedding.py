"""Has the ranks embed files or a source, and writes their vectors as one Parquet file."""

import contextlib
import itertools
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from dbx_lib import console, storage
from dbx_lib.config.schema import PictureSize, convert
from dbx_lib.data.prepare.unlabelled import interpret_input, open_pictures
from dbx_lib.data.sources import Parquet
from dbx_lib.data.sources.sharded import would_find
from dbx_lib.driver.first_weights import first_weights
from dbx_lib.driver.launching import launch_unless_alone
from dbx_lib.driver.preparation import temporary_workspace
from dbx_lib.errors import InputError
from dbx_lib.experiment.definition import SPLIT_KEYS
from dbx_lib.inference.embedder import EMBEDDING
from dbx_lib.inference.embedding_job import Embedded, EmbeddingJob
from dbx_lib.inference.features import BackboneFeatures, Features, RunFeatures
from dbx_lib.launch.options import LaunchOptions
from dbx_lib.models.backbones import BackboneName
from dbx_lib.models.heads.classifier import Classifier
from dbx_lib.portable.scaling import Ranges
from dbx_lib.reports.outputs import OutputFolder
from dbx_lib.reports.page import NotebookResult
from dbx_lib.specs import Size, as_size
from dbx_lib.tools.predict.pipeline import Tally

TABLE = "embeddings.parquet"
_SCHEMA = pa.schema(
    [("file", pa.string()), (EMBEDDING, pa.list_(pa.float32())), ("error", pa.string())],
    metadata={"dbx_lib_format_version": "1"},
)
_GROUP_ROWS = 4096
_ONLY_RGB = (
    " A backbone has no experiment, and takes only grey or RGB pictures. For other bands, embed "
    "with a run that was trained on them."
)


@dataclass(frozen=True, kw_only=True)
class Embeddings(NotebookResult):
    table: str  # the path of a Parquet file with a row for each picture
    model: str  # the checkpoint or the backbone
    dimensions: int
    embedded: int
    unreadable: int

    def __str__(self) -> str:
        rest = f" {self.unreadable} could not be read: see its error column."
        return (
            f"Embedded {self.embedded} picture(s) with {self.model}, as {self.dimensions} numbers "
            f"each.\n{self.table}{rest * bool(self.unreadable)}"
        )


def backbone_features(name: str, weights: str, size: int | Size, **more: Any) -> BackboneFeatures:
    name, size = convert(name, BackboneName, "backbone"), convert(size, PictureSize, "image_size")
    settings = convert({"name": name, "weights": weights}, Classifier, "")
    if settings.weights is None:
        raise InputError("Random weights give no useful features. Give weights: pretrained.")
    return BackboneFeatures(
        settings=settings,
        weights=first_weights(settings, []),
        title=name,
        key=(name, settings.weights, as_size(size)),
        size=as_size(size),
        **more,
    )


def run_embedding(
    job: EmbeddingJob,
    options: LaunchOptions,
    command: str,
    keep: Callable[[Embedded], None],
    advice: str = "",
) -> int:
    """Returns how many pictures were unreadable. `advice` is for when all are."""
    has_own_range = all(part.has_own_range for part in job.parts)
    tally = Tally(total=sum(map(len, job.parts)), has_own_range=has_own_range)
    with console.progress("Embedding", tally.total, delay=0) as bar:

        def note(found: Embedded) -> None:
            keep(found)
            for answer in found.answers:
                tally.add(answer.name, answer.error, answer.lost)
            bar.update(len(found.answers))

        launch_unless_alone(job, options, command, note)
    tally.check(advice)
    return len(tally.errors)


def check_free(folder: str) -> None:
    OutputFolder(folder, [TABLE]).check()


def _check_apart(folder: str, features: Features, input: Any) -> None:
    """Parquet data would take the table for one of its files, and could not be opened again."""
    sources = [interpret_input(input, features.scaling.stored_bands)]
    if isinstance(features, RunFeatures):
        sources += (getattr(features.trained.experiment, key) for key in SPLIT_KEYS)
    for source in sources:
        if isinstance(source, Parquet) and would_find(source.path, storage.join(folder, TABLE)):
            raise InputError(
                f"{TABLE} in {folder} would become part of the data {source.path}. Give an output "
                "outside it."
            )


def embed_to_folder(
    features: Features,
    input: Any,
    folder: str,
    batch_size: int,
    options: LaunchOptions,
    ranges: Ranges,
) -> Embeddings:
    """The rows wait on local disk, so the driver holds one batch or row group at a time."""
    _check_apart(folder, features, input)
    waiting: dict[int, tuple[IO[bytes], Any]] = {}  # by rank
    dimensions = 0
    with contextlib.ExitStack() as stack:
        workspace = stack.enter_context(temporary_workspace(storage.join(folder, "_work")))
        pictures = open_pictures(input, workspace, features.scaling, ranges)

        def keep(found: Embedded) -> None:
            nonlocal dimensions
            if found.rank not in waiting:
                file = stack.enter_context(tempfile.TemporaryFile())
                waiting[found.rank] = file, pa.ipc.new_stream(file, _SCHEMA)
            names, vectors, errors = [], [], []
            for position, answer in enumerate(found.answers, found.first):
                name = answer.name if pictures.files is None else pictures.files[position][0]
                names.append(_storable(name))
                errors.append(answer.error and _storable(answer.error))
                vectors.append(vector := (answer.fields or {}).get(EMBEDDING))
                dimensions = dimensions if vector is None else len(vector)
            waiting[found.rank][1].write_batch(pa.record_batch([names, vectors, errors], _SCHEMA))

        job = EmbeddingJob(features=features, parts=[pictures], batch_size=batch_size)
        advice = _ONLY_RGB * isinstance(features, BackboneFeatures)
        unreadable = run_embedding(job, options, "embed", keep, advice)
        table = stack.enter_context(tempfile.TemporaryFile())
        with pq.ParquetWriter(table, _SCHEMA, use_dictionary=False) as writer:
            batches = itertools.chain.from_iterable(_read(*waiting[r]) for r in sorted(waiting))
            while group := [*itertools.islice(batches, max(1, _GROUP_ROWS // batch_size))]:
                writer.write_table(pa.Table.from_batches(group))
            if gaps := [{"error": _storable(problem)} for problem in pictures.gaps]:
                writer.write_table(pa.Table.from_pylist(gaps, _SCHEMA))
        OutputFolder(folder, [TABLE]).write({TABLE: table})
    return Embeddings(
        table=storage.join(folder, TABLE),
        model=features.title,
        dimensions=dimensions,
        embedded=len(pictures) - unreadable,
        unreadable=unreadable + len(pictures.gaps),
    )


def _storable(text: str) -> str:
    """A file's name need not be UTF-8."""
    return text.encode(errors="backslashreplace").decode()


def _read(file: IO[bytes], stream: Any) -> Iterator[pa.RecordBatch]:
    stream.close()
    file.seek(0)
    yield from pa.ipc.open_stream(file)
