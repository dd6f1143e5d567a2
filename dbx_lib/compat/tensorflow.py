"""TensorFlow's private parts. All of them are needed from 2.16 to 2.22."""

# A failed collective has no status code of its own, in TensorFlow or in Horovod 0.28.
_PEER_SYMPTOMS = ("Horovod has been shut down", "gloo/", "Collective ops is aborted", "NCCL")


def disable_health_check() -> None:
    """`MultiWorkerMirroredStrategy` has no option for the thread in which it polls its peers."""
    from tensorflow.python.distribute import collective_all_reduce_strategy

    collective_all_reduce_strategy.CollectiveAllReduceExtended._enable_check_health = False


def is_peer_failure(error: BaseException) -> bool:
    """Whether a collective failed because of another rank. This never loads TensorFlow."""
    kind = type(error)
    is_cut_off = kind.__name__ == "UnavailableError" or any(s in str(error) for s in _PEER_SYMPTOMS)
    return is_cut_off and kind.__module__.startswith(("tensorflow", "horovod"))
