"""The releases of transformers whose hooks the quantizer is written for."""

from ..._core import Error

OLDEST = (5, 17)


def is_supported() -> bool:
    import transformers

    return tuple(map(int, transformers.__version__.split(".")[:2])) >= OLDEST


def require_supported() -> None:
    if not is_supported():
        raise Error(f"loading and saving sparse models needs transformers {OLDEST[0]}.{OLDEST[1]} or later; upgrade it")
