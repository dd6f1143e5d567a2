"""Which GPU a rank takes, with TensorFlow's list of devices replaced, since there is no GPU."""

import pytest
import tensorflow as tf

import dbx_lib
from dbx_lib.errors import InputError
from dbx_lib.launch import devices


@pytest.fixture
def pin(monkeypatch):
    """The GPUs that a host's ranks take, given what Spark assigned to each."""

    def pin(visible, assignments, mask=None):
        gpus, taken = list(range(visible)), []
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
        if mask is not None:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", mask)
        monkeypatch.setattr(tf.config, "list_physical_devices", lambda _: gpus)
        monkeypatch.setattr(tf.config, "get_visible_devices", lambda _: gpus)
        monkeypatch.setattr(tf.config, "set_visible_devices", lambda gpu, _: taken.append(gpu))
        monkeypatch.setattr(tf.config.experimental, "set_memory_growth", lambda *_: None)
        shared = devices.overlap(assignments)
        for place, assigned in enumerate(assignments):
            devices.pin_gpu(assigned=assigned, place=place, local_rank=place, shared=shared)
        return taken

    return pin


def test_whole_gpus_are_taken_as_spark_assigned_them(pin):
    assert pin(4, [["3"], ["1"]]) == [3, 1]


def test_ranks_that_were_given_parts_of_one_gpu_spread_out(pin):
    assert pin(4, [["0"], ["0"], ["1"]]) == [0, 1, 2]


@pytest.mark.parametrize("mask", [None, "0"])
def test_two_ranks_on_a_hosts_only_gpu_are_refused(pin, mask):
    with pytest.raises(InputError, match=r"spark\.task\.resource\.gpu\.amount to 1"):
        pin(1, [["0"], ["0"]], mask)


REFUSAL = r'cannot use it.*tensorflow\[and-cuda\].*CUDA_VISIBLE_DEVICES=""'


@pytest.mark.parametrize(
    ("assigned", "installed", "mask"),
    [(["0"], [], None), ([], ["Tesla T4"], None), ([], ["Tesla T4"], "0"), ([], ["L4"], "GPU-8f")],
)
def test_a_gpu_that_tensorflow_cannot_use_is_refused(pin, monkeypatch, assigned, installed, mask):
    monkeypatch.setattr(devices, "find_gpus", lambda: installed)
    with pytest.raises(InputError, match=REFUSAL):
        pin(0, [assigned], mask)


def test_a_gpu_whose_driver_is_broken_is_refused(pin, monkeypatch):
    monkeypatch.setattr(devices, "find_gpus", list)
    monkeypatch.setattr(devices.glob, "glob", lambda _: ["/dev/nvidia0"])
    with pytest.raises(InputError, match="nvidia-smi works"):
        pin(0, [[]])


@pytest.mark.parametrize("mask", ["", "-1", "NoDevFiles"])
def test_the_cpu_can_be_asked_for(pin, monkeypatch, mask):
    monkeypatch.setattr(devices, "find_gpus", lambda: ["Tesla T4"])
    assert pin(0, [[], ["0"]], mask) == []


def test_a_machine_without_a_gpu_needs_no_setting(pin, monkeypatch):
    monkeypatch.setattr(devices, "find_gpus", list)
    monkeypatch.setattr(devices.glob, "glob", lambda _: [])
    assert pin(0, [[]]) == []


def test_a_local_command_refuses_before_it_reads_or_writes_anything(monkeypatch, tmp_path):
    monkeypatch.setattr(devices, "find_gpus", lambda: ["Tesla T4"])
    monkeypatch.setattr(devices, "_has_cudnn", lambda: False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "99")  # none that this machine may have
    with pytest.raises(InputError, match=REFUSAL):
        dbx_lib.train("unread.yaml", tmp_path / "run", launcher="local")

    monkeypatch.setattr(devices, "_COUNT_GPUS", "print(0)")  # the same answer, without the wait
    for command in (dbx_lib.evaluate, lambda run: dbx_lib.predict(run, "unread", output="unmade")):
        with pytest.raises(InputError, match=REFUSAL):
            command(tmp_path / "run")
    assert list(tmp_path.iterdir()) == []
    monkeypatch.setattr("dbx_lib.tools.doctor.find_gpus", lambda: ["Tesla T4"])
    assert "cannot use it" in dbx_lib.doctor(launcher="local").errors[-1]
