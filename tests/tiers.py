"""Which tests each `make` target runs, and the order in which the files are handed out.

A test that launches ranks, or starts Spark or a server, has the marker `cluster`, and `--quick`
leaves it out. One that lacks the marker and starts such a program fails, and is told so.
The marker `slow` leaves out the few others that take ten seconds or so, over all their cases.

`make test` leaves out what is marked `release`, and `make test-release` runs it.
"""

import re
import subprocess
from unittest import mock

import pytest

# A test that takes a fixture of one of these names has the marker already.
CLUSTER_FIXTURES = {"spark", "s3", "ranks"}
_CLUSTER_PROGRAM = re.compile(
    r"dbx_lib\.launch\b.*main\(|\bspark-(submit|class) |^(\S*/)?(dbx-lib|horovodrun|mlflow) "
)


def crossed(rows, columns):
    """Every pair, as parameters. `make test` has each row once, with the columns in turn."""
    assert len(rows) >= len(columns), "so that it has each column too"
    return [
        pytest.param(row, column, marks=[pytest.mark.release] * (turn % len(columns) != place))
        for turn, row in enumerate(rows)
        for place, column in enumerate(columns)
    ]


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="leave out the marked, long tests")


def pytest_itemcollected(item):
    if CLUSTER_FIXTURES & set(item.fixturenames) or item.get_closest_marker("horovod"):
        item.add_marker("cluster")


def _is_long(item):
    return any(marker.name in ("cluster", "slow", "release") for marker in item.iter_markers())


def files_that_take(fixture, items):
    return {item.path for item in items if fixture in item.fixturenames}


@pytest.hookimpl(trylast=True)  # once `-m` has made its choice
def pytest_collection_modifyitems(config, items):
    if config.getoption("quick"):
        config.hook.pytest_deselected(items=list(filter(_is_long, items)))
        items[:] = [item for item in items if not _is_long(item)]
    # Spark's files follow one another, so that they share its session. The shortest files come
    # last, to fill the gap between the two processes.
    long_files = {item.path for item in items if _is_long(item)}
    turns = files_that_take("spark", items), long_files, files_that_take("in_process", items)
    items.sort(key=lambda item: [item.path not in files for files in turns])


def skip_if_quick(request):
    """For a cluster fixture, since a test may ask for it only once it runs."""
    if request.config.getoption("quick"):
        pytest.skip(f"needs {request.fixturename}")


@pytest.fixture(scope="session", autouse=True)
def cluster_programs():
    """Those started since the last test ended. Noted at `Popen`, which every launcher comes to."""
    started, start = [], subprocess.Popen.__init__

    def note_and_start(process, args, *more, **options):
        command = " ".join(map(str, args)) if isinstance(args, list | tuple) else str(args)
        if _CLUSTER_PROGRAM.search(command):
            started.append(command)
        start(process, args, *more, **options)

    with mock.patch.object(subprocess.Popen, "__init__", note_and_start):
        yield started


@pytest.fixture(autouse=True)
def only_a_marked_test_starts_a_cluster(request, cluster_programs):
    yield
    started = cluster_programs.copy()
    cluster_programs.clear()
    is_marked = request.node.get_closest_marker("cluster")
    if started and not (is_marked or CLUSTER_FIXTURES & set(request.fixturenames)):
        pytest.fail(f"Add @pytest.mark.cluster to this test, which started: {started[0]}", False)
