"""Sums through TensorFlow's own collectives: gRPC on CPUs, NCCL on GPUs. No Horovod is needed."""

import json
from collections.abc import Sequence

import tensorflow as tf

from dbx_lib.compat import patching
from dbx_lib.compat.tensorflow import disable_health_check
from dbx_lib.launch import network
from dbx_lib.launch.worker import Worker, sum_key

# Far from the keys that TensorFlow's strategies count up from 1.
_CPU_GROUP, _GPU_GROUP = 7_000_001, 7_000_002
_strategies: list[tf.distribute.Strategy] = []  # kept, because the servers end with them


def connect(*, peers: Sequence[str], rank: int, local_rank: int, local_size: int) -> Worker:
    """`peers` are every rank's `address:port`. Call this before TensorFlow runs anything."""
    config = {"cluster": {"worker": list(peers)}, "task": {"type": "worker", "index": rank}}
    # The strategy only starts the servers; the driver already watches the ranks' health.
    disable_health_check()
    with patching.environment(TF_CONFIG=json.dumps(config)):
        _strategies.append(tf.distribute.MultiWorkerMirroredStrategy())
    if all(map(network.is_loopback, peers)):  # its server ignores the address that it is given
        network.confine_to_loopback(int(peers[rank].rpartition(":")[2]))
    has_gpu = bool(tf.config.get_visible_devices("GPU"))

    def add_up(tensor: tf.Tensor, name: str) -> tf.Tensor:
        on_gpu = has_gpu and tensor.dtype.is_floating
        with tf.device(f"/job:worker/task:{rank}/device:{'GPU' if on_gpu else 'CPU'}:0"):
            return tf.raw_ops.CollectiveReduceV2(
                input=tensor,
                group_size=len(peers),
                group_key=_GPU_GROUP if on_gpu else _CPU_GROUP,
                instance_key=sum_key(tensor, name),
                ordering_token=[],
                merge_op="Add",
                final_op="Id",
                communication_hint="nccl" if on_gpu else "ring",
            )

    return Worker(
        rank=rank, size=len(peers), local_rank=local_rank, local_size=local_size, add_up=add_up
    )
