"""`nmgen.norm`, and its operator."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from .._calls import is_forward_mode, is_traced
from .._core import Error, NormKernel
from .._library import DTYPES, NUMBER_FORMATS, SAFETENSORS_DTYPES, dtype_name
from .._linear.compute import check_static_scale, static_codes

CODES = {name: SAFETENSORS_DTYPES[NUMBER_FORMATS[name].tensor_type] for name in ("int8", "fp8")}
PIECE = 8  # The kernel loads this many values at once.


class Normed(NamedTuple):
    """A layer takes the first two, as `layer(y, scales)`."""

    y: Tensor
    scales: Tensor | None  # If y holds codes: one for each token, or `y_scale`.
    sum: Tensor  # x + residual, or x if there is none.


def norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    kind: str = "rms",
    eps: float = 1e-5,
    residual: Tensor | None = None,
    codes: str | None = None,
    y_scale: Tensor | None = None,
) -> Normed:
    """RMSNorm, or LayerNorm with `kind="layer"`, over the last dimension of x + residual, in one kernel.

    With `codes`, which is "int8" or "fp8", y is quantised as a layer with such activations would do it, and has no
    gradient. For a static fp8 layer, `y_scale` is the one float32 scale of all tokens. A call that records gradients
    runs PyTorch's operators.
    """
    if kind not in ("rms", "layer"):
        raise Error(f"a norm's kind is 'rms' or 'layer', and not {kind!r}")
    if codes is not None and codes not in CODES:
        raise Error(f"a norm's codes are 'int8' or 'fp8', and not {codes!r}")
    _check(x, residual, weight, bias)
    if y_scale is not None:
        if codes != "fp8":
            raise Error("y_scale needs codes='fp8', since only those can carry a NaN to the next layer")
        check_static_scale(y_scale, x.device)
        y_scale = y_scale.detach()
    arguments = (x, residual, weight, bias, eps, kind == "layer", codes or "none")
    tensors = [tensor for tensor in (x, residual, weight, bias) if tensor is not None]
    if is_forward_mode() or (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)):
        y, scales, total = _in_pytorch(*arguments, y_scale)
    else:
        y, scales, total = (norm_operator if is_traced(x) else _run)(*arguments, False, y_scale)
    if y_scale is not None:
        scales = y_scale
    return Normed(y, scales if codes else None, x if residual is None else total)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """For a caller that has checked the operands, and wants neither gradients nor tracing."""
    return _run(x, None, weight, None, eps, False, "none", False)[0]


@functools.cache
def has_kernel(
    features: int, dtype: torch.dtype, device: torch.device, centres: bool = False, codes: str = "none"
) -> bool:
    """Whether a norm can be taken over unasked. Under NMGEN_NO_COMPILE, its kernel must be in the database."""
    if not NormKernel.takes(features) or dtype not in DTYPES.values():
        return False
    if device.type != "cuda":
        return device.type == "cpu"
    return _kernel(features, dtype, centres, codes).is_available(device.index)


def _check(x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None) -> None:
    if x.dtype not in DTYPES.values():
        raise Error(f"a norm takes float32, float16 or bfloat16, and x is {x.dtype}")
    if x.dim() == 0 or x.shape[-1] == 0:
        raise Error(f"x is {list(x.shape)}, so it has no features to normalise")
    row = x.shape[-1:]
    for name, given, shape in (("residual", residual, x.shape), ("weight", weight, row), ("bias", bias, row)):
        if given is not None and (given.shape != shape or given.dtype != x.dtype or given.device != x.device):
            found = f"{list(given.shape)} {given.dtype} on {given.device}"
            raise Error(f"the {name} is {found}, but this x needs {list(shape)} {x.dtype} on {x.device}")


def _in_pytorch(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    centres: bool,
    codes: str,
    y_scale: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Like the kernel, it works in float32, and rounds the sum and y."""
    total = x if residual is None else x + residual
    y = (functional.layer_norm if centres else functional.rms_norm)(total.float(), x.shape[-1:], eps=eps)
    y = y if weight is None else y * weight
    y = (y if bias is None else y + bias).to(x.dtype)
    scales = x.new_empty(0, dtype=torch.float32)
    if y_scale is not None:
        y = static_codes(y, y_scale)
    elif codes != "none":
        y, scales = _quantised(y.detach().float(), CODES[codes], NUMBER_FORMATS[codes].largest)
    return y.contiguous(), scales, x.new_empty(0) if residual is None else total.contiguous()


def _quantised(y: Tensor, dtype: torch.dtype, largest: float) -> tuple[Tensor, Tensor]:
    scales = y.abs().amax(-1) / y.new_full((), largest)  # On a GPU, dividing by a plain number would multiply.
    scaled = (y * scales.reciprocal().nan_to_num().unsqueeze(-1)).nan_to_num().clamp(-largest, largest)
    return (scaled if dtype.is_floating_point else scaled.round()).to(dtype), scales.where(scales.isfinite(), torch.nan)


def _run(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    centres: bool,
    codes: str,
    feeds_layer: bool,
    y_scale: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """y, its scales and the sum. An operator cannot return None, so one that is not wanted is empty."""
    features = x.shape[-1]
    if not x.is_cuda or not NormKernel.takes(features):
        return _in_pytorch(x, residual, weight, bias, eps, centres, codes, y_scale)
    y, scales, total = outputs = _outputs(x, residual, codes, y_scale)
    inputs = [None if tensor is None else _aligned(tensor) for tensor in (x, residual, weight, bias)]
    tensors = [*inputs, y, total, None, None] if codes == "none" else [*inputs, None, total, y, scales]
    addresses = (0 if tensor is None else tensor.data_ptr() for tensor in (*tensors, y_scale))
    gpu = x.get_device()
    stream = torch._C._cuda_getCurrentRawStream(gpu)
    _kernel(features, x.dtype, centres, codes).run(gpu, stream, x.numel() // features, eps, feeds_layer, *addresses)
    return outputs


def _outputs(x: Tensor, residual: Tensor | None, codes: str, y_scale: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    return (
        x.new_empty(x.shape, dtype=x.dtype if codes == "none" else CODES[codes]),
        x.new_empty(0 if codes == "none" or y_scale is not None else x.shape[:-1], dtype=torch.float32),
        x.new_empty(0 if residual is None else x.shape),
    )


def _aligned(tensor: Tensor) -> Tensor:
    is_ready = tensor.is_contiguous() and tensor.data_ptr() % (PIECE * tensor.itemsize) == 0
    return tensor if is_ready else tensor.clone(memory_format=torch.contiguous_format)


@functools.cache
def _kernel(features: int, dtype: torch.dtype, centres: bool, codes: str) -> NormKernel:
    return NormKernel(features, dtype_name(dtype), centres, codes)


norm_operator = torch.library.custom_op("nmgen::norm", _run, mutates_args=())
norm_operator.register_fake(
    lambda x, residual, weight, bias, eps, centres, codes, _, y_scale=None: _outputs(x, residual, codes, y_scale)
)
