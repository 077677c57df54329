"""A layer of experts on its buffers, by the route that the device, autocast, autograd and tracing each need."""

from typing import Any

import torch
from torch import Tensor

from .._calls import autocast_dtype, is_forward_mode, is_traced
from .._core import Error
from .._linear import compute
from .._linear.kind import Kind, kind_named
from .kind import ExpertsKind, Options, activated, experts_kind
from .stack import bytes_of, layout_of


def experts(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    kind: str,
) -> Tensor:
    """`gate_up` and `down` are the buffers of ExpertStacks, and `kind` is the key of an ExpertsKind."""
    if is_forward_mode():
        raise Error("experts have no forward-mode derivative")
    dtype = autocast_dtype(x)
    if dtype is not None and x.is_floating_point():
        x = x.to(_constants(kind)[2])
    operands = x, ids, weights, gate_up, down, gate_up_bias, down_bias, kind
    if torch.is_grad_enabled() and any(
        own is not None and own.requires_grad for own in (x, weights, gate_up_bias, down_bias)
    ):
        y = _in_steps(*operands)  # The activation's gradient needs its input, which the kernels never store.
    else:
        y = experts_operator(*operands) if is_traced(x) else _run(*operands)
    return y if dtype is None else y.to(dtype)


@torch.compiler.assume_constant_result  # type: ignore[misc]
def _constants(kind: str) -> tuple[tuple[Any, ...], bool, torch.dtype, str, str]:
    """The compiler cannot follow a kind's making, and need not."""
    named = experts_kind(kind)
    return tuple(named.options), named.gate_up.gated, named.down.dtype, named.gate_up.key, named.down.key


def _run(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    kind: str,
) -> Tensor:
    if not gate_up.is_cuda:
        return _in_steps(x, ids, weights, gate_up, down, gate_up_bias, down_bias, kind).clone()  # It must be no view.
    named = experts_kind(kind)
    _check(x, ids, weights, (gate_up, down), (gate_up_bias, down_bias), named)
    if weights.dtype is not x.dtype:
        weights = weights.float()
    operands = [
        None if own is None else own.contiguous() for own in (gate_up, gate_up_bias, down, down_bias, x, ids, weights)
    ]
    kernels = named.kernels(ids.shape[-1])
    m = x.numel() // x.shape[-1]
    y = x.new_empty(x.shape)
    workspace = gate_up.new_empty(kernels.workspace_bytes(m))
    gpu = gate_up.get_device()
    kernels.run(
        gpu,
        torch._C._cuda_getCurrentRawStream(gpu),
        [0 if own is None else own.data_ptr() for own in (*operands, y, workspace)],
        m,
        named.options.first_expert,
        ids.dtype is torch.int64,
        weights.dtype is torch.float32,
    )
    return y


experts_operator = torch.library.custom_op("nmgen::experts", _run, mutates_args=())


@experts_operator.register_fake
def _experts_shape(x: Tensor, ids: Tensor, weights: Tensor, *others: Any) -> Tensor:
    _check(x, ids, weights, others[:2], others[2:4], experts_kind(others[4]))
    return x.new_empty(x.shape)


def _check(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    buffers: tuple[Tensor, ...],
    biases: tuple[Tensor | None, ...],
    kind: ExpertsKind,
) -> None:
    device, dtype = buffers[0].device, kind.down.dtype
    for packed, size, bias, own in zip(buffers, kind.buffer_bytes, biases, (kind.gate_up, kind.down), strict=True):
        if packed.dtype is not torch.uint8 or packed.shape != (size,) or packed.device != device:
            raise compute.mismatch("packed buffer", packed, f"{size} bytes on {device}")
        if bias is not None and (bias.dtype, bias.device, bias.shape) != (dtype, device, (kind.options.experts, own.n)):
            raise compute.mismatch("bias", bias, f"[{kind.options.experts}, {own.n}] {dtype} on {device}")
    compute.check_input(x, buffers[0], kind.gate_up, None, dtype)
    _check_routes(x, ids, weights)


def _check_routes(x: Tensor, ids: Tensor, weights: Tensor) -> None:
    fits = ids.dim() == x.dim() > 0 and ids.shape[:-1] == x.shape[:-1] and ids.shape[-1] > 0
    if not fits or ids.dtype not in (torch.int32, torch.int64) or ids.device != x.device:
        raise compute.mismatch("tensor of ids", ids, f"int32 or int64 on {x.device}, with a row for each token")
    if weights.shape != ids.shape or not weights.is_floating_point() or weights.device != x.device:
        raise compute.mismatch("tensor of routing weights", weights, f"{list(ids.shape)} floats on {x.device}")


def _in_steps(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    kind: str,
) -> Tensor:
    """For the CPU, and for gradients. All but the bare products is PyTorch's, in float32."""
    fields, gated, dtype, gate_up_kind, down_kind = _constants(kind)
    options = Options(*fields)
    if not torch.compiler.is_compiling():
        _check(x, ids, weights, (gate_up, down), (gate_up_bias, down_bias), experts_kind(kind))
    active, hidden = ids.shape[-1], x.shape[-1]
    own_ids = ids.flatten().long() - options.first_expert
    is_here = (own_ids >= 0) & (own_ids < options.experts)
    own_ids = own_ids.where(is_here, -1)

    def project(rows: Tensor, packed: Tensor, bias: Tensor | None, own_kind: str) -> Tensor:
        z: Tensor = products_operator(rows, own_ids, packed, own_kind, False).float()
        return z if bias is None else z + bias[own_ids].where(is_here[:, None], 0)

    rows = x.reshape(-1, hidden).repeat_interleave(active, 0)
    rows = activated(project(rows, gate_up, gate_up_bias, gate_up_kind), options, gated).to(dtype)
    terms = project(rows, down, down_bias, down_kind) * weights.flatten().where(is_here, 0).float()[:, None]
    return terms.view(-1, active, hidden).sum(1).to(dtype).view(x.shape)


@torch.library.custom_op("nmgen::expert_products", mutates_args=())
def products_operator(rows: Tensor, ids: Tensor, packed: Tensor, kind: str, transposed: bool) -> Tensor:
    """Each row times its expert's Wᵀ, or W if `transposed`, with a linear kernel for each. An id of -1 gives zeros."""
    result = _products_shape(rows, ids, packed, kind, transposed).zero_()
    layout = layout_of(kind)
    # A GPU's layout interleaves a gate's rows. The host writes another, since it reads scales of blocks by their rows.
    interleaves = kind_named(kind).gated and packed.is_cuda
    plain = Kind.of(layout.stored if packed.is_cuda else kind_named(kind).info, "none", False)
    found, counts = ids.unique(return_counts=True)
    for expert, places in zip(found.tolist(), ids.argsort().split(counts.tolist()), strict=True):
        if expert < 0:
            continue
        weight, own = bytes_of(packed, expert, layout), rows[places]
        if not packed.is_cuda:
            weight = layout.read(weight).layout()
        if transposed:
            own = own.unflatten(1, (2, -1)).mT.flatten(1) if interleaves else own
            result[places] = compute.input_gradient(own, weight, plain, 0, 1)
        else:
            batches = own.split(1) if plain.has_outliers else [own]  # Each row has outliers of its own.
            own = torch.cat([compute.linear(batch, weight, None, plain) for batch in batches])
            result[places] = own.unflatten(1, (-1, 2)).mT.flatten(1) if interleaves else own
    return result


def _products_shape(rows: Tensor, ids: Tensor, packed: Tensor, kind: str, transposed: bool) -> Tensor:
    return rows.new_empty(rows.shape[0], kind_named(kind).k if transposed else kind_named(kind).n)


def _save_operands(ctx: Any, inputs: tuple[Tensor, Tensor, Tensor, str, bool], output: Tensor) -> None:
    _, ids, packed, ctx.kind, ctx.transposed = inputs
    ctx.save_for_backward(ids, packed)


def _products_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    """It passes straight through any rounding of the rows."""
    return products_operator(gradient, *ctx.saved_tensors, ctx.kind, not ctx.transposed), None, None, None, None


products_operator.register_fake(_products_shape)
products_operator.register_autograd(_products_backward, setup_context=_save_operands)
