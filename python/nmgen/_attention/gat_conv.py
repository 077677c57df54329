"""PyTorch Geometric's GATConv and GATv2Conv, on sparse attention."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.jit import is_scripting  # type: ignore[attr-defined]

from .._core import Error
from .additive_conv import AdditiveConv, as_matrix, bare_weight, check_size, linear, target_count
from .conv import OptionalInt, OptionalTensor, check_features, joined, overload, widened
from .message_passing import Adjacency, SparseTensor, edges_like, sparse_tensor_like
from .operands import Kind


class GATConv(AdditiveConv):
    """The layer of that name in PyTorch Geometric, with its arguments and its state dict.

    A size of -1, for `in_channels` or `edge_dim`, is taken from the first input. The `options` are `aggr`,
    `aggr_kwargs` and `flow`.
    """

    def __init__(
        self,
        in_channels: int | tuple[int, int],
        out_channels: int,
        heads: int = 1,
        concat: bool = True,
        negative_slope: float = 0.2,
        dropout: float = 0.0,
        add_self_loops: bool = True,
        edge_dim: int | None = None,
        fill_value: float | Tensor | str = "mean",
        bias: bool = True,
        residual: bool = False,
        **options: Any,
    ) -> None:
        shared = (heads, concat, negative_slope, dropout, add_self_loops, edge_dim, fill_value)
        super().__init__(in_channels, out_channels, *shared, **options)
        width, is_shared = heads * out_channels, isinstance(in_channels, int)
        of_source, of_target = (in_channels, in_channels) if isinstance(in_channels, int) else in_channels
        self.lin = linear(of_source, width, bias=False) if is_shared else None
        self.lin_src = None if is_shared else linear(of_source, width, bias=False)
        self.lin_dst = None if is_shared else linear(of_target, width, bias=False)
        self.att_src = nn.Parameter(torch.empty(1, heads, out_channels))
        self.att_dst = nn.Parameter(torch.empty(1, heads, out_channels))
        self.lin_edge = None if edge_dim is None else linear(edge_dim, width, bias=False)
        self.att_edge = None if edge_dim is None else nn.Parameter(torch.empty(1, heads, out_channels))
        self._add_last_parameters(bias, residual)

    @overload
    def forward(
        self,
        x: Tensor | tuple[Tensor, Tensor | None],
        edge_index: Adjacency,
        edge_attr: Tensor | None = None,
        size: tuple[int, int] | None = None,
        return_attention_weights: None = None,
    ) -> Tensor: ...

    @overload
    def forward(  # noqa: F811
        self,
        x: Tensor | tuple[Tensor, Tensor | None],
        edge_index: Tensor,
        edge_attr: Tensor | None = None,
        size: tuple[int, int] | None = None,
        return_attention_weights: bool = True,
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]: ...

    @overload
    def forward(  # noqa: F811
        self,
        x: Tensor | tuple[Tensor, Tensor | None],
        edge_index: SparseTensor,
        edge_attr: Tensor | None = None,
        size: tuple[int, int] | None = None,
        return_attention_weights: bool = True,
    ) -> tuple[Tensor, SparseTensor]: ...

    def forward(  # noqa: F811
        self,
        x: Tensor | tuple[Tensor, Tensor | None],
        edge_index: Adjacency,
        edge_attr: Tensor | None = None,
        size: tuple[int, int] | None = None,
        return_attention_weights: bool | None = None,
    ) -> Tensor | tuple[Tensor, tuple[Tensor, Tensor]] | tuple[Tensor, SparseTensor]:
        """
        Args:
            x: [nodes, in_channels], or a pair: that of the sources, and that of the targets, which may be None.
            edge_index: [2, edges], a sparse adj_t, or a Graph. A tensor is prepared once for all layers, each of which
                then waits for the GPU to confirm that it has not changed. A Graph avoids that.
            edge_attr: [edges, edge_dim]. A layer with no `edge_dim` only passes it to hooks and overridden steps.
            size: The numbers of sources and of targets.
            return_attention_weights: The result is then `(out, (edge_index, weights))`, with the self-loops among the
                edges, and [edges, heads] weights from after the dropout.
        """
        x_target: Tensor | None = None
        if isinstance(x, Tensor):
            x_source, x_target = x, x
        else:
            x_source, x_target = x
        sources, targets = self._project(x_source, x_target)
        if targets is None:
            rows = target_count(edge_index, size, sources.shape[0], self._is_reversed())
            targets = sources.new_zeros(rows, self.heads, self.out_channels)
        if size is not None:
            check_size(size, sources.shape[0], targets.shape[0])
        out, ids, weights = self._convolve(sources, targets, edge_index, edge_attr, return_attention_weights)
        out = self._finished(out, x_target, self.att_src.dtype)

        if return_attention_weights is None:
            return out
        if not is_scripting() and not return_attention_weights:
            return out
        assert ids is not None and weights is not None
        if isinstance(edge_index, SparseTensor):
            return out, sparse_tensor_like(edge_index, ids, weights)
        else:  # TorchScript leaves out a branch that the types rule out, but not what follows a return.
            return out, (edges_like(edge_index, ids, weights), weights)

    def edge_update(
        self,
        alpha_j: Tensor,
        alpha_i: Tensor,
        edge_attr: OptionalTensor,
        index: Tensor,
        ptr: OptionalTensor,
        dim_size: OptionalInt,
    ) -> Tensor:
        """The step of `edge_updater`, with the arguments that hooks on PyTorch Geometric's layer see."""
        sums = alpha_j + alpha_i
        if edge_attr is not None and self.lin_edge is not None:
            sums = sums + self._edge_terms(edge_attr)
        return self._weights_of(nn.functional.leaky_relu(sums, float(self.negative_slope)), index, dim_size)

    def _project(self, x_source: Tensor, x_target: Tensor | None) -> tuple[Tensor, Tensor | None]:
        shape = (-1, self.heads, self.out_channels)
        if not is_scripting():
            check_features(x_source)
            if x_target is not None:
                check_features(x_target)
        if self.lin is not None:
            sources = self.lin(x_source).view(shape)
            if x_target is None:
                return sources, None
            return sources, sources if x_target is x_source else self.lin(x_target).view(shape)
        else:
            sources = self.lin_src(x_source).view(shape)  # type: ignore[misc]
            return sources, None if x_target is None else self.lin_dst(x_target).view(shape)  # type: ignore[misc]

    def _node_terms(self, sources: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        return (sources * self.att_src).sum(-1), (targets * self.att_dst).sum(-1)

    def _edge_terms(self, edge_attr: Tensor) -> Tensor:
        """[edges, heads]"""
        if self.lin_edge is None or self.att_edge is None:
            raise Error("GATConv has no lin_edge")
        else:
            keys = widened(self.lin_edge(as_matrix(edge_attr))).view(-1, self.heads, self.out_channels)
            return (keys * self.att_edge).sum(-1)

    def _update_edges(self, edge_index: Tensor, terms: tuple[Tensor, ...], edge_attr: Tensor | None) -> Tensor:
        return self.edge_updater(edge_index, alpha=terms, edge_attr=edge_attr)  # type: ignore[no-any-return, operator]

    def _kernel_operands(self, edge_attr: Tensor | None) -> tuple[Tensor, Tensor | None, None]:
        att = torch.cat([self.att_dst, self.att_src])
        if edge_attr is None or self.lin_edge is None or self.att_edge is None:
            return att, None, None
        edge_attr = as_matrix(edge_attr)
        if (weight := self._edge_weight(edge_attr)) is None:
            return att, self._edge_terms(edge_attr), None
        # Both steps are linear, so joining them first leaves no tensor of edges × d.
        of_heads = (weight * self.att_edge[0, :, :, None]).sum(1)
        with torch.autocast(edge_attr.device.type, enabled=False):
            return att, nn.functional.linear(edge_attr.to(of_heads.dtype), of_heads), None

    def _kinds(self, plainest: Kind) -> list[Kind]:
        kind = plainest._replace(score="gat", self_loops=bool(self.add_self_loops))
        return [kind] if self.edge_dim is None else [kind, kind._replace(bias=True, fp32_bias=kind.dtype.itemsize == 2)]


class GATv2Conv(AdditiveConv):
    """The layer of that name in PyTorch Geometric, with its arguments and its state dict.

    A size of -1, for `in_channels` or `edge_dim`, is taken from the first input. The `options` are `aggr`,
    `aggr_kwargs` and `flow`.
    """

    def __init__(
        self,
        in_channels: int | tuple[int, int],
        out_channels: int,
        heads: int = 1,
        concat: bool = True,
        negative_slope: float = 0.2,
        dropout: float = 0.0,
        add_self_loops: bool = True,
        edge_dim: int | None = None,
        fill_value: float | Tensor | str = "mean",
        bias: bool = True,
        share_weights: bool = False,
        residual: bool = False,
        **options: Any,
    ) -> None:
        shared = (heads, concat, negative_slope, dropout, add_self_loops, edge_dim, fill_value)
        super().__init__(in_channels, out_channels, *shared, **options)
        width = heads * out_channels
        of_source, of_target = (in_channels, in_channels) if isinstance(in_channels, int) else in_channels
        self.share_weights = share_weights
        self.lin_l = linear(of_source, width, bias)
        self.lin_r = self.lin_l if share_weights else linear(of_target, width, bias)
        self.att = nn.Parameter(torch.empty(1, heads, out_channels))
        self.lin_edge = None if edge_dim is None else linear(edge_dim, width, bias=False)
        self._add_last_parameters(bias, residual)

    @overload
    def forward(
        self,
        x: Tensor | tuple[Tensor, Tensor],
        edge_index: Adjacency,
        edge_attr: Tensor | None = None,
        return_attention_weights: None = None,
    ) -> Tensor: ...

    @overload
    def forward(  # noqa: F811
        self,
        x: Tensor | tuple[Tensor, Tensor],
        edge_index: Tensor,
        edge_attr: Tensor | None = None,
        return_attention_weights: bool = True,
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]: ...

    @overload
    def forward(  # noqa: F811
        self,
        x: Tensor | tuple[Tensor, Tensor],
        edge_index: SparseTensor,
        edge_attr: Tensor | None = None,
        return_attention_weights: bool = True,
    ) -> tuple[Tensor, SparseTensor]: ...

    def forward(  # noqa: F811
        self,
        x: Tensor | tuple[Tensor, Tensor],
        edge_index: Adjacency,
        edge_attr: Tensor | None = None,
        return_attention_weights: bool | None = None,
    ) -> Tensor | tuple[Tensor, tuple[Tensor, Tensor]] | tuple[Tensor, SparseTensor]:
        """
        Args:
            x: [nodes, in_channels], or a pair: that of the sources, and that of the targets.
            edge_index: [2, edges], a sparse adj_t, or a Graph, as for GATConv.
            edge_attr: [edges, edge_dim].
            return_attention_weights: As for GATConv.
        """
        if isinstance(x, Tensor):
            x_source, x_target = x, x
        else:
            x_source, x_target = x
        if edge_attr is not None and self.lin_edge is None:
            raise Error("GATv2Conv cannot honour edge_attr unless it is made with edge_dim")
        sources, targets = self._project(x_source, x_target)
        out, ids, weights = self._convolve(sources, targets, edge_index, edge_attr, return_attention_weights)
        out = self._finished(out, x_target, self.att.dtype)

        if return_attention_weights is None:
            return out
        if not is_scripting() and not return_attention_weights:
            return out
        assert ids is not None and weights is not None
        if isinstance(edge_index, SparseTensor):
            return out, sparse_tensor_like(edge_index, ids, weights)
        else:  # TorchScript leaves out a branch that the types rule out, but not what follows a return.
            return out, (edges_like(edge_index, ids, weights), weights)

    def edge_update(
        self,
        x_j: Tensor,
        x_i: Tensor,
        edge_attr: OptionalTensor,
        index: Tensor,
        ptr: OptionalTensor,
        dim_size: OptionalInt,
    ) -> Tensor:
        """The step of `edge_updater`, with the arguments that hooks on PyTorch Geometric's layer see."""
        edge_key = self._edge_key(edge_attr)
        inputs = x_i + (x_j if edge_key is None else x_j + edge_key)
        scores = (nn.functional.leaky_relu(inputs, float(self.negative_slope)) * self.att).sum(-1)
        return self._weights_of(scores, index, dim_size)

    def _project(self, x_source: Tensor, x_target: Tensor) -> tuple[Tensor, Tensor]:
        shape = (-1, self.heads, self.out_channels)
        if not is_scripting():
            check_features(x_source)
            check_features(x_target)
            layers = [self._modules["lin_l"], self._modules["lin_r"]]
            both = joined(layers, x_source) if x_source is x_target and not self.share_weights else None
            if both is not None:
                sources, targets = both.view(-1, 2, self.heads, self.out_channels).unbind(1)
                return sources, targets
        sources = self.lin_l(x_source).view(shape)
        return sources, sources if self.share_weights and x_source is x_target else self.lin_r(x_target).view(shape)

    def _edge_key(self, edge_attr: Tensor | None) -> Tensor | None:
        if self.lin_edge is None:
            return None
        else:
            shape = (-1, self.heads, self.out_channels)
            return None if edge_attr is None else self.lin_edge(as_matrix(edge_attr)).view(shape)

    def _node_terms(self, sources: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        return sources, targets

    def _update_edges(self, edge_index: Tensor, terms: tuple[Tensor, ...], edge_attr: Tensor | None) -> Tensor:
        return self.edge_updater(edge_index, x=terms, edge_attr=edge_attr)  # type: ignore[no-any-return, operator]

    def _is_widening(self, edge_dim: int) -> bool:
        """Otherwise the projection is no larger than `edge_attr`, and cuBLAS is faster than the kernels."""
        return edge_dim < self.heads * self.out_channels

    def _kernel_operands(self, edge_attr: Tensor | None) -> tuple[Tensor, None, Tensor | None]:
        weight = None if edge_attr is None else self._edge_weight(as_matrix(edge_attr))
        if edge_attr is None or weight is None or not self._is_widening(weight.shape[2]):
            return self.att, None, self._edge_key(edge_attr)
        return torch.cat([widened(self.att), weight.permute(2, 0, 1)]), None, as_matrix(edge_attr)

    def _kinds(self, plainest: Kind) -> list[Kind]:
        kind = plainest._replace(score="gatv2", self_loops=bool(self.add_self_loops))
        if self.lin_edge is None:
            return [kind]
        edge_dim = 0 if (weight := bare_weight(self.lin_edge)) is None else weight.shape[1]
        return [kind, kind._replace(edge_key=True, edge_dim=edge_dim if self._is_widening(edge_dim) else 0)]
