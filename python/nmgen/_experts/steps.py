"""A layer of experts, one expert at a time on the linear kernels: for the CPU, and for the backward pass."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._calls import OUTSIDE_CUDA_GRAPHS
from .._linear import compute
from .._linear.kind import Kind, kind_named
from .kind import ExpertsKind, activated
from .stack import bytes_of, layout_of


class Steps:
    """It has a row for each token and slot, sorted by expert. All but the bare products is PyTorch's, in float32."""

    def __init__(
        self,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        buffers: Sequence[Tensor],
        biases: Sequence[Tensor | None],
        kind: ExpertsKind,
    ) -> None:
        self._x, self._weights, self._buffers, self._biases, self._kind = x, weights, buffers, biases, kind
        experts, own_ids = kind.options.experts, ids.flatten().long() - kind.options.first_expert
        own_ids, self._slots = (
            own_ids.where(own_ids >= 0, experts).clamp(max=experts).sort(stable=True)
        )  # Others' last.
        self._is_here, self._ids = (own_ids < experts)[:, None], own_ids.clamp(max=experts - 1)
        self._shares = weights.reshape(-1, 1)[self._slots].float().where(self._is_here, 0)
        # This is the only wait for the GPU.
        self._starts = torch.searchsorted(own_ids, torch.arange(experts + 1, device=ids.device)).cpu()

    def forward(self) -> Tensor:
        outputs = self._projected(self._activated(self._projected(self._rows_of(self._x), 0)), 1)
        return self._sum_by_token(outputs * self._shares).clone()  # An operator's result must be no view.

    def backward(self, gradient: Tensor, biases_need_it: Sequence[bool]) -> list[Tensor | None]:
        """The gradients of x, the routing weights and the two biases. They pass straight through any rounding."""
        z = self._projected(self._rows_of(self._x), 0)  # The kernels never store the activation's input.
        with torch.enable_grad():
            h = self._activated(z.requires_grad_())
        dy = self._rows_of(gradient)
        dh = self._product(dy, 1, transposed=True)  # For a routing weight of 1, so that down's output is not needed.
        (dz,) = torch.autograd.grad(h, z, dh * self._shares, create_graph=torch.is_grad_enabled())
        by_weight = (dh * h).sum(1, keepdim=True)
        if (down_bias := self._biases[1]) is not None:
            by_weight = by_weight + (dy.float() * down_bias[self._ids]).sum(1, keepdim=True)
        by_weight = self._unsorted(by_weight.where(self._is_here, 0)).view(self._weights.shape)
        return [
            self._sum_by_token(self._product(dz, 0, transposed=True)),
            by_weight.to(self._weights.dtype),
            self._sum_by_expert(dz) if biases_need_it[0] else None,
            self._sum_by_expert(dy * self._shares) if biases_need_it[1] else None,
        ]

    def _rows_of(self, tokens: Tensor) -> Tensor:
        return tokens.reshape(-1, tokens.shape[-1])[self._slots // self._weights.shape[-1]]

    def _product(self, rows: Tensor, place: int, transposed: bool = False) -> Tensor:
        """`place` is 0 for gate_up, and 1 for down."""
        kind = (self._kind.gate_up, self._kind.down)[place]
        arguments = rows.to(kind.dtype), self._starts, self._buffers[place], kind.key, transposed
        return products_operator(*arguments).float()  # type: ignore[no-any-return]

    def _projected(self, rows: Tensor, place: int) -> Tensor:
        z, bias = self._product(rows, place), self._biases[place]
        return z if bias is None else z + bias[self._ids].where(self._is_here, 0)

    def _activated(self, z: Tensor) -> Tensor:
        return activated(z, self._kind.options, self._kind.gate_up.gated)

    def _unsorted(self, rows: Tensor) -> Tensor:
        return torch.empty_like(rows).index_copy(0, self._slots, rows)

    def _sum_by_token(self, rows: Tensor) -> Tensor:
        return self._unsorted(rows).view(*self._weights.shape, rows.shape[1]).sum(-2).to(self._x.dtype)

    def _sum_by_expert(self, rows: Tensor) -> Tensor:
        sums = rows.new_zeros(self._kind.options.experts, rows.shape[1])
        return sums.index_put((self._ids,), rows.where(self._is_here, 0), accumulate=True).to(self._x.dtype)


def prepare_backward(kind: ExpertsKind, gpu: int, tokens: int) -> None:
    """Any expert may have all the tokens."""
    _lone_kind(kind.gate_up.key).kernels.prepare(gpu, tokens)
    for own in (kind.gate_up, kind.down):
        _lone_kind(own.key).kernels.prepare_gradient(gpu, tokens, False)


def _lone_kind(kind: str) -> Kind:
    """Of the linear layer that an expert's bytes are on a GPU, where the rows of a gate and its up alternate."""
    return Kind.of(layout_of(kind).stored, "none", False)


@torch.library.custom_op("nmgen::expert_products", mutates_args=(), **OUTSIDE_CUDA_GRAPHS)
def products_operator(rows: Tensor, starts: Tensor, packed: Tensor, kind: str, transposed: bool) -> Tensor:
    """Each row times its expert's Wᵀ, or W if `transposed`. Expert e has the rows from `starts[e]` to the next start,
    and any after the last give zeros."""
    layout, named = layout_of(kind), kind_named(kind)
    # The host writes a plain layout, since it reads scales of blocks by their rows.
    plain = _lone_kind(kind) if packed.is_cuda else Kind.of(named.info, "none", False)
    interleaves = named.gated and packed.is_cuda
    if interleaves and transposed:
        rows = rows.unflatten(1, (2, -1)).mT.flatten(1)
    *groups, rest = rows.tensor_split(starts[1:].tolist())
    results = []
    for expert, own in enumerate(groups):
        if len(own) == 0:
            continue
        weight = bytes_of(packed, expert, layout)
        if not packed.is_cuda:
            weight = layout.read(weight).layout()
        if transposed:
            results.append(compute.input_gradient(own, weight, plain, 0, 1))
        else:
            batches = own.split(1) if plain.has_outliers else [own]  # Each row has outliers of its own.
            results += [compute.linear(batch, weight, None, plain) for batch in batches]
    result = torch.cat([*results, _products_shape(rest, starts, packed, kind, transposed).zero_()])
    return result.unflatten(1, (-1, 2)).mT.flatten(1).contiguous() if interleaves and not transposed else result


def _products_shape(rows: Tensor, starts: Tensor, packed: Tensor, kind: str, transposed: bool) -> Tensor:
    return rows.new_empty(rows.shape[0], kind_named(kind).k if transposed else kind_named(kind).n)


def _save_operands(ctx: Any, inputs: tuple[Tensor, Tensor, Tensor, str, bool], output: Tensor) -> None:
    _, starts, packed, ctx.kind, ctx.transposed = inputs
    ctx.save_for_backward(starts, packed)


def _products_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    """For second derivatives."""
    return products_operator(gradient, *ctx.saved_tensors, ctx.kind, not ctx.transposed), None, None, None, None


products_operator.register_fake(_products_shape)
products_operator.register_autograd(_products_backward, setup_context=_save_operands)
