"""TensorFlow, imported at its first use. The driver reads every task, and must not load it."""

from typing import Any

Tensor = Any


class _TensorFlow:
    def __getattr__(self, name: str) -> Any:
        import tensorflow

        return getattr(tensorflow, name)


tf: Any = _TensorFlow()
