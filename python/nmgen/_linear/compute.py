"""The computations on a packed buffer, each checked, on a GPU or a CPU.

`linear` is on the path of every eager call, so it reads few attributes and allocates once.
"""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from .._core import Error, PackedWeight
from .._library import host_bytes
from .kind import ACTIVATIONS, Kind
from .packing import unpack

FP8 = torch.float8_e4m3fn
ROW_ALIGNMENT = 16  # In bytes. Rows of x that start elsewhere may be copied to a workspace.
STRIP_ROWS = 16  # The gradient's kernels start at a multiple of this many rows of the layout.


def linear(
    x: Tensor,
    packed: Tensor,
    bias: Tensor | None,
    kind: Kind,
    x_scales: Tensor | None = None,
    y_scale: Tensor | None = None,
) -> Tensor:
    """activation(x Wᵀ + bias), where x and y each hold codes if they have scales. It records no gradient."""
    check_operands(x, packed, bias, kind, x_scales)
    if y_scale is not None:
        check_static_scale(y_scale, packed.device)
    if not packed.is_cuda:
        y = _linear_on_host(x, packed, bias, kind, x_scales)
        return y if y_scale is None else static_codes(y, y_scale)

    x = x.contiguous()
    if bias is not None:
        bias = bias.contiguous()
    *leading, k = x.shape
    m = x.numel() // k
    if x_scales is None and y_scale is None:
        y = x.new_empty(*leading, kind.outputs)  # PyTorch parses separate sizes faster than a tuple.
    else:
        x_scales = None if x_scales is None else x_scales.contiguous()
        y = x.new_empty(*leading, kind.outputs, dtype=kind.dtype if y_scale is None else FP8)
    x_address = x.data_ptr()
    kernels = kind.kernels if y_scale is None else kind.code_kernels
    workspace = None
    if m > kind.most_unstaged_rows or (x_address | kind.x_row_bytes) % ROW_ALIGNMENT:
        workspace = packed.new_empty(kernels.workspace_bytes(m))
    gpu = packed.get_device()
    kernels.run(
        gpu,
        torch._C._cuda_getCurrentRawStream(gpu),
        packed.data_ptr(),
        0 if bias is None else bias.data_ptr(),
        x_address,
        y.data_ptr(),
        m,
        0 if workspace is None else workspace.data_ptr(),
        0 if x_scales is None else x_scales.data_ptr(),
        0 if y_scale is None else y_scale.data_ptr(),
    )
    return y


def input_gradient(dy: Tensor, packed: Tensor, kind: Kind, first_row: int, row_step: int) -> Tensor:
    """dy W, where column i of dy belongs to row `first_row + i * row_step` of the layout. It records no gradient."""
    check_gradient(dy, packed, kind)
    *leading, columns = dy.shape
    if not packed.is_cuda:
        with torch.autocast("cpu", enabled=False):
            return dy @ expand(packed, kind, slice(first_row, first_row + columns * row_step, row_step))

    rows, first_row = aligned_gradient(dy.reshape(-1, columns), first_row, row_step)
    dx = dy.new_empty(*leading, kind.k)
    gpu = packed.get_device()
    stream = torch._C._cuda_getCurrentRawStream(gpu)
    addresses = packed.data_ptr(), rows.data_ptr(), dx.data_ptr()
    kind.kernels.gradient(gpu, stream, *addresses, len(rows), rows.shape[1], rows.stride(0), first_row, row_step)
    return dx


def aligned_gradient(dy: Tensor, first_row: int, row_step: int) -> tuple[Tensor, int]:
    """The matrix dy and its first row as the kernels take them. If it must be copied, zeros pad it on both sides."""
    m, columns = dy.shape
    piece = ROW_ALIGNMENT // dy.itemsize
    before = first_row % STRIP_ROWS // row_step
    has_whole_pieces = columns % piece == 0 and dy.stride(0) % piece == 0 and dy.data_ptr() % ROW_ALIGNMENT == 0
    if before == 0 and has_whole_pieces and dy.stride(1) == 1 and dy.stride(0) >= columns:
        return dy, first_row
    end = before + columns
    padded = dy.new_zeros(m, end + -end % piece)
    padded[:, before:end] = dy
    return padded[:, :end], first_row - before * row_step


def expand(packed: Tensor, kind: Kind, rows: slice | None = None) -> Tensor:
    """The dense [n, k] weight or some of its rows, in the layout's order, as a new tensor."""
    _check_buffer(packed, kind)
    if packed.is_cpu:
        whole = _rows_in_layout_order(unpack(PackedWeight.of_layout(packed, kind.info, kind.interleaved)), kind)
        return whole if rows is None else whole[rows]
    own = range(kind.n)[rows or slice(None)]
    dense = packed.new_empty((len(own), kind.k), dtype=kind.dtype)
    if packed.is_cuda:
        gpu = packed.get_device()
        stream = torch._C._cuda_getCurrentRawStream(gpu)
        kind.kernels.expand(gpu, stream, packed.data_ptr(), dense.data_ptr(), len(own), own.start, own.step)
    elif not packed.is_meta:
        raise Error(f"a sparse layer runs on an NVIDIA GPU or a CPU, and this one is on {packed.device}")
    return dense


def epilogue(y: Tensor, kind: Kind) -> Tensor:
    """What the kind's kernel would make of the bare product."""
    activation = ACTIVATIONS[kind.activation]
    return activation(y[..., 0::2]) * y[..., 1::2] if kind.gated else activation(y)


def in_layout_order(bias: Tensor, kind: Kind) -> Tensor:
    return _interleaved(bias) if kind.gated else bias


def _interleaved(rows: Tensor) -> Tensor:
    """Those of the gate and of its up projection in turn."""
    return torch.unflatten(rows, 0, (2, -1)).transpose(0, 1).flatten(0, 1)


def joined(biases: Sequence[Tensor]) -> Tensor:
    if are_adjacent(biases):
        return biases[0].as_strided([sum(map(Tensor.numel, biases))], [1])
    return torch.cat(list(biases))


def are_adjacent(biases: Sequence[Tensor]) -> bool:
    return (
        all(map(Tensor.is_contiguous, biases))
        and all(first.data_ptr() + first.nbytes == second.data_ptr() for first, second in pairwise(biases))
        and biases[0].untyped_storage().data_ptr() == biases[-1].untyped_storage().data_ptr()
    )


def dequantised(codes: Tensor, scales: Tensor) -> Tensor:
    """In float32. There is a scale for each row, or one for all."""
    return (codes.float().reshape(-1, codes.shape[-1]) * scales.reshape(-1, 1)).view(codes.shape)


def static_codes(y: Tensor, scale: Tensor) -> Tensor:
    """The fp8 codes that a kernel would write in place of y."""
    y, largest = y.detach().float(), torch.finfo(FP8).max
    scaled = (y * scale.detach().reshape(()).reciprocal().nan_to_num()).clamp(-largest, largest)
    return scaled.where(y.isfinite(), torch.nan).to(FP8)


def check_static_scale(scale: Tensor, device: torch.device) -> None:
    if scale.dtype is not torch.float32 or scale.device != device or scale.numel() != 1:
        found = f"{list(scale.shape)} {scale.dtype} on {scale.device}"
        raise Error(f"the scale of the codes is {found}, but must be one torch.float32 on {device}")


def check_operands(x: Tensor, packed: Tensor, bias: Tensor | None, kind: Kind, x_scales: Tensor | None) -> None:
    _check_buffer(packed, kind)
    check_input(x, packed, kind, x_scales, kind.dtype)
    if bias is not None and (bias.dtype is not kind.dtype or bias.device != packed.device or bias.shape != (kind.n,)):
        raise mismatch("bias", bias, f"[{kind.n}] {kind.dtype} on {packed.device}")


def check_input(x: Tensor, packed: Tensor, kind: Kind, x_scales: Tensor | None, plain_dtype: torch.dtype) -> None:
    device = packed.device
    shape = x.shape
    dtype = plain_dtype if x_scales is None else _code_dtype(kind)
    if x.dtype is not dtype or x.device != device or not shape or shape[-1] != kind.k:
        raise mismatch("input", x, f"[..., {kind.k}] {dtype} on {device}")
    if x_scales is not None:
        count = 1 if kind.is_static else x.numel() // kind.k
        if x_scales.dtype is not torch.float32 or x_scales.device != device or x_scales.numel() != count:
            raise mismatch("tensor of scales", x_scales, f"{count} of torch.float32 on {device}")


def check_gradient(dy: Tensor, packed: Tensor, kind: Kind) -> None:
    _check_buffer(packed, kind)
    if dy.dtype is not kind.dtype or dy.device != packed.device or dy.dim() == 0:
        raise mismatch("output's gradient", dy, f"{kind.dtype} on {packed.device}")


def _code_dtype(kind: Kind) -> torch.dtype:
    if kind.code_dtype is None:
        raise Error(f"the input has scales, but a layer whose quant is {kind.quant} takes plain {kind.dtype}")
    if kind.has_outliers:
        raise Error(f"the input has scales, but a layer with outliers must quantise it itself; pass {kind.dtype}")
    return kind.code_dtype


def _check_buffer(packed: Tensor, kind: Kind) -> None:
    if packed.dtype is not torch.uint8 or packed.numel() != kind.layout_bytes or not packed.is_contiguous():
        raise mismatch("packed buffer", packed, f"{kind.layout_bytes} contiguous bytes")


def mismatch(name: str, found: Tensor, wanted: str) -> Error:
    return Error(f"the {name} is {list(found.shape)} {found.dtype} on {found.device}, but the layer takes {wanted}")


def _linear_on_host(x: Tensor, packed: Tensor, bias: Tensor | None, kind: Kind, x_scales: Tensor | None) -> Tensor:
    """Like the kernels, it works in float32 and rounds once."""
    with torch.autocast("cpu", enabled=False):
        x, weight = _host_operands(x.contiguous().float(), packed, kind, x_scales)
        y = torch.nn.functional.linear(x, weight, None if bias is None else in_layout_order(bias.float(), kind))
        return epilogue(y, kind).to(kind.dtype, copy=True)  # Autograd lets nobody write to a view from an operator.


def _host_operands(x: Tensor, packed: Tensor, kind: Kind, x_scales: Tensor | None) -> tuple[Tensor, Tensor]:
    """The numbers that the kernels would multiply."""
    if kind.quant == "none" or not packed.is_cpu:
        return x, expand(packed, kind).float()
    weight = PackedWeight.of_layout(packed, kind.info, kind.interleaved)
    if x_scales is not None:
        x = dequantised(x, x_scales)
    elif kind.code_dtype is not None and x.numel() > 0:
        # A NaN or an infinity has no code. It spoils its own row, and has no say in which columns are outliers.
        finite = x.isfinite()
        x = weight.rounded_input(host_bytes(x.where(finite, 0))).view(torch.float32).view(x.shape)
        x = x.where(finite.all(-1, keepdim=True), torch.nan)
    return x, _rows_in_layout_order(weight.decoded().view(torch.float32).view(kind.n, kind.k), kind)


def _rows_in_layout_order(matrix: Tensor, kind: Kind) -> Tensor:
    """The host must read a layout as it was written: a pattern's own positions follow it, and do not alternate."""
    return _interleaved(matrix) if kind.interleaved else matrix
