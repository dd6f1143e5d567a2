import hashlib
import json
import shutil
from pathlib import Path

import pytest

from dbx_lib.errors import InputError, SupersededError
from dbx_lib.runs import checkpoints
from dbx_lib.runs.checkpoints import checkpoint_name, find_checkpoint, find_last, prune
from dbx_lib.runs.records import FileChecksum, Manifest, ProgressRecord, RunDescription
from dbx_lib.runs.run_folder import begin_attempt, check_usable
from tests.runs import saved_steps


def begin(run_dir):
    return begin_attempt(str(run_dir), RunDescription(experiment={"epochs": 1}), after=None)


def save(attempt, step, score=None, best=None):
    name = checkpoint_name(step, attempt)
    manifest = Manifest(
        progress=ProgressRecord(step=step),
        score=score,
        best=best and checkpoint_name(best, attempt),
        description=attempt.description(),
    )
    checkpoints.write_checkpoint(attempt, name, {"weights": b"%d" % step * 50}, manifest)
    return Path(attempt.run_dir, "checkpoints", name)


def step_of(checkpoint):
    return int(checkpoint.name.split("-")[1])


def edit(path, old, new):
    assert old in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(old, new, 1))


AS_A_KILL_LEAVES_IT = [
    lambda folder: (folder / "manifest.json").unlink(),
    lambda folder: (folder / "manifest.json").write_bytes(b""),
]
LATER_DAMAGE = [
    lambda folder: (folder / "manifest.json").write_bytes(b"\xff[1"),
    lambda folder: edit(folder / "manifest.json", b"0.9", b"0.8"),
    lambda folder: (folder / "weights").unlink(),
    lambda folder: edit(folder / "weights", b"2", b"3"),
]


@pytest.mark.parametrize("damage", AS_A_KILL_LEAVES_IT + LATER_DAMAGE)
def test_a_resume_passes_over_a_damaged_checkpoint_with_a_warning(tmp_path, capsys, damage):
    attempt = begin(tmp_path)
    save(attempt, 1, score=0.5, best=1)
    damage(folder := save(attempt, 2, score=0.9, best=2))

    assert step_of(find_last(str(tmp_path))[0]) == 1
    assert folder.name in capsys.readouterr().err
    with pytest.raises(InputError, match="is damaged"):
        find_checkpoint(str(tmp_path), folder.name)


@pytest.mark.parametrize("damage", AS_A_KILL_LEAVES_IT + LATER_DAMAGE[:2])
def test_a_checkpoint_without_a_whole_manifest_is_neither_best_nor_last(tmp_path, damage):
    save(attempt := begin(tmp_path), 1, score=0.5, best=1)
    damage(save(attempt, 2, score=0.9, best=2))
    assert [step_of(find_checkpoint(str(tmp_path), which)) for which in ("best", "last")] == [1, 1]


@pytest.mark.parametrize("damage", [shutil.rmtree, *AS_A_KILL_LEAVES_IT, *LATER_DAMAGE])
def test_no_other_checkpoint_stands_in_for_the_best(tmp_path, damage):
    damage(best := save(attempt := begin(tmp_path), 2, score=0.9, best=2))
    other = save(attempt, 3, score=0.5, best=2)
    with pytest.raises(InputError, match=rf"best checkpoint .*{best.name}, is .*{other.name}"):
        find_checkpoint(str(tmp_path), "best")
    assert step_of(find_checkpoint(str(tmp_path), "last")) == 3


@pytest.mark.parametrize("damage", LATER_DAMAGE[2:])
def test_no_earlier_checkpoint_stands_in_for_the_last(tmp_path, damage):
    save(attempt := begin(tmp_path), 1)
    damage(save(attempt, 2))
    for which in ("best", "last"):
        with pytest.raises(InputError, match=f"{which} checkpoint .* is damaged: weights"):
            find_checkpoint(str(tmp_path), which)


def test_pruning_keeps_the_best_the_newest_and_what_is_not_ours(tmp_path):
    attempt = begin(tmp_path)
    (notes := tmp_path / "checkpoints" / "my-copy").mkdir(parents=True)
    for step in range(1, 7):
        save(attempt, step, score=-abs(step - 2), best=min(step, 2))
        prune(attempt, keep=2)
    assert saved_steps(tmp_path) == [2, 5, 6]
    assert notes.exists()
    assert [step_of(find_checkpoint(str(tmp_path), which)) for which in ("best", "last")] == [2, 6]


def test_a_damaged_checkpoint_does_not_count_as_kept(tmp_path):
    attempt = begin(tmp_path)
    save(attempt, 1)
    (save(attempt, 2) / "weights").unlink()
    _, damaged = find_last(str(tmp_path))
    save(attempt, 3)
    prune(attempt, keep=2, damaged=damaged)
    assert saved_steps(tmp_path)[0] == 1


@pytest.mark.parametrize("damage", AS_A_KILL_LEAVES_IT + LATER_DAMAGE)
def test_pruning_leaves_what_cannot_be_read(tmp_path, damage):
    first = begin(tmp_path)
    save(first, 1)
    damage(folder := save(first, 2, score=0.9))
    files, (_, damaged), second = (
        sorted(folder.iterdir()),
        find_last(str(tmp_path)),
        begin(tmp_path),
    )
    for step in (2, 3, 4):
        newest = save(second, step, score=1, best=step)
        prune(second, keep=1, damaged=damaged)
    assert checkpoints.list_checkpoints(str(tmp_path)) == [folder.name, newest.name]
    assert sorted(folder.iterdir()) == files


@pytest.mark.parametrize("damage", LATER_DAMAGE)
def test_a_run_whose_only_checkpoint_is_damaged_does_not_start_again(tmp_path, damage):
    damage(save(begin(tmp_path), 2, score=0.9))
    with pytest.raises(InputError, match="cannot go on from any"):
        find_last(str(tmp_path))


@pytest.mark.parametrize("damage", AS_A_KILL_LEAVES_IT)
def test_a_run_that_was_killed_in_its_first_save_starts_again(tmp_path, damage):
    damage(save(begin(tmp_path), 2))
    assert find_last(str(tmp_path))[0] is None


def test_pruning_leaves_added_files_links_later_steps_and_other_runs(tmp_path):
    other = begin_attempt(str(tmp_path), RunDescription(experiment={}, history="x"), after=None)
    save(other, 1)
    older = begin(tmp_path)
    (own := save(older, 2) / "mine.keras").write_text("weights")
    (link := save(older, 3)).rename(tmp_path / "moved")
    link.symlink_to(tmp_path / "moved")
    (save(older, 4) / "weights").write_bytes(b"4")
    save(older, 5)
    save(older, 9)
    save(newer := begin(tmp_path), 6)
    prune(newer, keep=1)
    assert saved_steps(tmp_path) == [1, 3, 4, 9, 6]
    assert list(own.parent.iterdir()) == [own]


def test_the_older_of_two_attempts_neither_saves_nor_prunes(tmp_path):
    older = begin(tmp_path)
    save(older, 4)
    save(older, 9)
    save(begin(tmp_path), 5)
    with pytest.raises(SupersededError):
        save(older, 10)
    with pytest.raises(SupersededError):
        prune(older, keep=1)
    assert saved_steps(tmp_path) == [4, 9, 5]
    assert step_of(find_last(str(tmp_path))[0]) == 5


def test_a_newer_format_is_refused_and_not_taken_for_damage(tmp_path):
    manifest = save(begin(tmp_path), 1) / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 3}))
    with pytest.raises(InputError, match=r"format version 3.*Upgrade"):
        find_last(str(tmp_path))


def test_a_manifest_lists_each_files_size_and_checksum(tmp_path):
    folder = save(begin(tmp_path), 1)
    digest = hashlib.sha256(b"1" * 50).hexdigest()
    stored = json.loads((folder / "manifest.json").read_text())
    assert stored["files"] == {"weights": {"bytes": 50, "sha256": digest}}
    assert find_last(str(tmp_path))[0].manifest.files == {"weights": FileChecksum(50, digest)}


def test_a_wrong_name_lists_the_right_ones(tmp_path):
    name = save(begin(tmp_path), 1).name
    with pytest.raises(InputError, match=name):
        find_checkpoint(str(tmp_path), "bset")


def test_the_users_own_experiment_file_is_never_overwritten(tmp_path):
    begin(tmp_path)
    check_usable(str(tmp_path))
    (tmp_path / "experiment.yaml").write_text("epochs: 3  # mine\n")
    with pytest.raises(InputError, match="a file of your own"):
        check_usable(str(tmp_path))
