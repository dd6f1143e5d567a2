"""Each source gives the batches that it gave in bf81887. Never regenerate the stored files."""

import PIL
import pytest

from tests import stack
from tests.release import batches
from tests.release.pinned import assert_kept, released

# A table needs Spark, which takes too long for the short selection.
CASES = [pytest.param(*c, marks=[pytest.mark.short] * (c[0] != "table")) for c in batches.SOURCES]
pytestmark = [
    pytest.mark.usefixtures("in_process"),
    pytest.mark.parametrize(("kind", "labels"), CASES),
]
FEW = ("training, none", "training, all in turn", "evaluation, plain")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return batches.unpack(tmp_path_factory.mktemp("sources"))


@pytest.fixture
def source(request, root, kind, labels):
    spark = request.getfixturevalue("spark") if kind == "table" else None
    return batches.source_keys(root, kind, labels, spark)


def assert_released_batches(source, kind, labels, work_dir, only):
    found = batches.first_batches(source, labels, work_dir, only)
    stored = released("batches")[f"{kind} of {labels}"]
    expected = {name: stored[name] for name in only or stored}
    if int(PIL.__version__.split(".")[0]) >= 13:
        # Its resizing gives other pixels in the release too. The two runtimes' stacks check them.
        for name in (name for name in expected if name.startswith("training")):
            del expected[name]["pixels"]
    assert_kept(expected, found)


def test_a_source_gives_the_released_batches(source, kind, labels, tmp_path):
    """The folders have each augmentation alone too, for both kinds of label."""
    only = FEW if kind in batches.CONTAINERS else None
    assert_released_batches(source, kind, labels, tmp_path, only)


@pytest.mark.release
def test_it_does_so_under_each_augmentation(source, kind, labels, tmp_path):
    assert_released_batches(source, kind, labels, tmp_path, None)


def test_a_source_keeps_its_fingerprint(source, kind, labels, tmp_path, tracking_uri):
    found = batches.fingerprint(source, labels, tmp_path / "run", tracking_uri)
    expected = released("fingerprints")[f"{kind} of {labels}"]
    if kind == "table" and not stack.IS_DBR15:
        # A new snapshot's size depends on the PyArrow that writes it. A run keeps its own.
        del found["names_and_sizes"], expected["names_and_sizes"]
    assert found == expected
