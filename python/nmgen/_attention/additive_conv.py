"""What GATConv and GATv2Conv share: self-loops, the three paths of conv.py, the residual and the bias."""

import math
from abc import abstractmethod
from typing import Any

import torch
from torch import Tensor, nn
from torch.jit import is_scripting  # type: ignore[attr-defined]

from .._core import Error
from .call import WeightRequest, attend
from .conv import AttentionConv, LazyLinear, bare_parameters, widened
from .graph import Graph, check_edge_index
from .host import softmax
from .message_passing import REDUCTIONS, Adjacency, SparseTensor, checked_edge_index, edge_index_of, features_in
from .self_loops import reduced_at_targets, with_self_loops


class AdditiveConv(AttentionConv):
    """`sources` and `targets` are the nodes' features after their linear layers, as [nodes, heads, d]."""

    def __init__(
        self,
        in_channels: int | tuple[int, int],
        out_channels: int,
        heads: int,
        concat: bool,
        negative_slope: float,
        dropout: float,
        add_self_loops: bool,
        edge_dim: int | None,
        fill_value: float | Tensor | str,
        **options: Any,
    ) -> None:
        if isinstance(fill_value, str) and fill_value not in REDUCTIONS:
            raise Error(
                f"fill_value is {fill_value!r}, but must be a number, a tensor or one of {', '.join(REDUCTIONS)}"
            )
        super().__init__(in_channels, out_channels, heads, concat, dropout, edge_dim, **options)
        self.negative_slope = negative_slope
        self.add_self_loops = add_self_loops
        self.fill_value = fill_value

    def _add_last_parameters(self, bias: bool, residual: bool) -> None:
        """An optimiser's state follows the order in which parameters are added."""
        width = self.out_channels * (self.heads if self.concat else 1)
        of_target = self.in_channels if isinstance(self.in_channels, int) else self.in_channels[1]
        self.residual = residual
        self.res = linear(of_target, width, bias=False) if residual else None
        self.bias = nn.Parameter(torch.empty(width)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """It draws what PyTorch Geometric would from the same seed."""
        super().reset_parameters()
        for name, layer in self._modules.items():
            if name != "aggr_module" and layer is not None:
                for inner in layer.modules():
                    if isinstance(inner, nn.Linear):
                        _reset_linear(inner)
        for name, parameter in self._parameters.items():
            if parameter is not None and name.startswith("att"):
                _glorot(parameter)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def message(self, x_j: Tensor, alpha: Tensor) -> Tensor:
        """The step of `propagate`, with the arguments that hooks on PyTorch Geometric's layer see."""
        return self._for_aggregation(alpha.unsqueeze(-1) * x_j)

    @abstractmethod
    def _node_terms(self, sources: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """What `edge_update` takes of each end of an edge."""

    @abstractmethod
    def _update_edges(self, edge_index: Tensor, terms: tuple[Tensor, ...], edge_attr: Tensor | None) -> Tensor:
        """Calls `edge_updater`."""

    @abstractmethod
    def _kernel_operands(self, edge_attr: Tensor | None) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """att, bias and edge_key."""

    def _edge_weight(self, edge_attr: Tensor) -> Tensor | None:
        """That of `lin_edge`, as [heads, d, edge_dim], unless the layer must be called."""
        layer = self._modules.get("lin_edge")
        if isinstance(layer, nn.LazyLinear) and not torch.compiler.is_compiling():
            layer(edge_attr[:0])
        if (weight := bare_weight(layer)) is None:
            return None
        if edge_attr.shape[1] != weight.shape[1]:
            raise Error(f"edge_attr has {edge_attr.shape[1]} features, but edge_dim is {weight.shape[1]}")
        return torch.unflatten(widened(weight), 0, (self.heads, -1))

    def _weights_of(self, scores: Tensor, targets: Tensor, rows: int | None) -> Tensor:
        assert rows is not None
        return nn.functional.dropout(softmax(scores, targets.long(), rows), float(self.dropout), self.training)

    def _convolve(
        self, sources: Tensor, targets: Tensor, edges: Adjacency, edge_attr: Tensor | None, with_weights: bool | None
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """[rows, heads, d]. Then, at least if they are wanted, the edges with their loops, and their weights."""
        q, k = targets, sources
        loops = min(q.shape[0], k.shape[0]) if self.add_self_loops else 0
        is_watched = False if is_scripting() else self._is_watched()
        edge_attr = self._edge_features(edges, edge_attr, is_watched)
        if is_scripting():
            ids = edge_index_of(edges, False)  # type: ignore[arg-type]
        else:
            if not is_watched and self._suits_kernels():
                return self._convolve_fused(q, k, edges, edge_attr, loops, bool(with_weights))
            ids = self._given_ids(edges, q, k)

        if edge_attr is not None:
            edge_attr = self._with_loop_features(edges, edge_attr, ids, loops)
        ids, shown = self._listed(edges, ids, loops)
        if edge_attr is not None and shown is not None:
            edge_attr = edge_attr.index_select(0, shown)
        # Widened before they are gathered, so that their gradients are summed in float32 too.
        sources, targets = widened(sources), widened(targets)
        of_sources, of_targets = self._node_terms(sources, targets)
        if not is_scripting() and is_watched:
            ids, step = ids.clone(), -1 if self._is_reversed() else 1  # A hook may write to the ids.
            # These steps take a pair in the order of edge_index's rows, whichever of them sends.
            weights = self._update_edges(ids, (of_sources, of_targets)[::step], edge_attr)
            return self.propagate(ids, x=(sources, targets)[::step], alpha=weights), ids, weights  # type: ignore[operator]

        senders, receivers = (ids.flip(0) if self._is_reversed() else ids).long().unbind()
        of_sources, of_targets, rows = (
            of_sources.index_select(0, senders),
            of_targets.index_select(0, receivers),
            q.shape[0],
        )
        weights = self.edge_update(of_sources, of_targets, edge_attr, receivers, None, rows)  # type: ignore[operator]
        messages = self.message(sources.index_select(0, senders), weights)
        return self.aggregate(messages, receivers, None, rows), ids, weights

    def _convolve_fused(
        self, q: Tensor, k: Tensor, edges: Adjacency, edge_attr: Tensor | None, loops: int, with_weights: bool
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        graph, ids, request = self._prepared(edges, q, k), None, None
        given: Tensor | None = None  # Only if needed, since a Graph on a GPU must first list its edges.
        if edge_attr is not None and not edge_attr.is_floating_point():
            edge_attr = edge_attr.to(q.dtype)
        if edge_attr is not None and self.add_self_loops:
            given = self._given_ids(edges, q, k)
            edge_attr = as_matrix(self._with_loop_features(edges, edge_attr, given, loops))
            # The kernels skip a replaced loop, but a NaN in its features would reach the gradient of `lin_edge`.
            edge_attr = edge_attr.masked_fill(nn.functional.pad(given[0] == given[1], (0, loops))[:, None], 0)
        elif edge_attr is not None and isinstance(edges, Tensor) and edges.layout == torch.strided:
            _check_rows(edge_attr, edges)
        if with_weights:
            given = self._given_ids(edges, q, k) if given is None else given
            ids, shown = self._listed(edges, given, loops)
            request = WeightRequest(given.shape[1] + loops, shown, after_dropout=True, is_before_out=True)
        att, bias, edge_key = self._kernel_operands(edge_attr)
        edge_key = None if edge_key is None else edge_key.to(q.dtype)
        dropout, score = (
            self.dropout if self.training else 0.0,
            (widened(att), self.negative_slope, bool(self.add_self_loops)),
        )
        out, _, weights = attend(q, k, k, graph, bias, None, edge_key, None, dropout, request, False, *score)
        return out, ids, weights

    def _given_ids(self, edges: Adjacency, q: Tensor, k: Tensor) -> Tensor:
        """[2, edges], as the caller has them whatever the flow."""
        ids = checked_edge_index(edges, q, k, self._is_reversed())
        check_edge_index(ids)
        return ids.flip(0) if self._is_reversed() else ids

    def _listed(self, edges: Adjacency, ids: Tensor, loops: int) -> tuple[Tensor, Tensor | None]:
        """The edges as PyTorch Geometric lists them, and their places among the kernels' if those differ."""
        if not self.add_self_loops:
            return ids, None
        ids, shown = with_self_loops(ids, loops)
        if isinstance(edges, SparseTensor) or (isinstance(edges, Tensor) and edges.layout != torch.strided):
            shown = shown[(ids[1].long() * 2**31 + ids[0])[shown].argsort()]
        return ids.index_select(1, shown), shown

    def _edge_features(self, edges: Adjacency, edge_attr: Tensor | None, is_watched: bool) -> Tensor | None:
        """None if they take no part. Hooks and overridden steps get them as given, even with no `edge_dim`."""
        if self.edge_dim is None and not is_watched:
            return None
        if isinstance(edges, SparseTensor):
            if self.add_self_loops and self.edge_dim is not None:
                raise NotImplementedError("a SparseTensor cannot have both edge features and add_self_loops")
            edge_attr = features_in(edges, edge_attr)
        elif isinstance(edges, Tensor):
            edge_attr = features_in(edges, edge_attr)
        return edge_attr

    def _with_loop_features(self, edges: Adjacency, edge_attr: Tensor, ids: Tensor, loops: int) -> Tensor:
        _check_rows(edge_attr, ids)
        if not self.add_self_loops:
            return edge_attr
        fill, shape = self.fill_value, list(edge_attr.shape)
        shape[0] = loops
        if isinstance(edges, SparseTensor):  # As its `set_diag` does.
            of_loops = edge_attr.new_ones(shape)
        elif isinstance(fill, str):
            of_loops = reduced_at_targets(as_matrix(edge_attr), ids, loops, fill).view(shape)
        elif isinstance(fill, Tensor):
            of_loops = fill.to(edge_attr.device, edge_attr.dtype).expand(shape)
        else:
            of_loops = edge_attr.new_full(shape, 1.0 if fill is None else float(fill))
        return torch.cat([edge_attr, of_loops])

    def _finished(self, out: Tensor, x_target: Tensor | None, dtype: torch.dtype) -> Tensor:
        """From [rows, heads, d]. Under autocast, PyTorch Geometric's result has the parameters' `dtype`."""
        out = out.flatten(1) if self.concat else out.mean(1, dtype=dtype)
        if self.res is not None and x_target is not None:
            out = out.to(dtype) + self.res(x_target)
        if self.bias is None:
            # The backward pass reads attention's result, and the caller may change ours in place.
            return out.to(dtype, copy=True)
        else:
            return (out + self.bias).to(dtype)


def _check_rows(edge_attr: Tensor, edge_index: Tensor) -> None:
    if edge_attr.shape[0] != edge_index.shape[1]:
        raise Error(f"edge_attr has {edge_attr.shape[0]} rows, but there are {edge_index.shape[1]} edges")


def as_matrix(edge_attr: Tensor) -> Tensor:
    """[edges, edge_dim], also from one number for each edge."""
    return edge_attr.unsqueeze(-1).flatten(1)


def bare_weight(layer: nn.Module | None) -> Tensor | None:
    """Of a layer that only multiplies by it."""
    parameters = bare_parameters(layer)
    return None if parameters is None or parameters[1] is not None else parameters[0]


def target_count(edges: Adjacency, size: tuple[int, int] | None, sources: int, is_reversed: bool) -> int:
    """For a call that has no features of the targets."""
    if size is not None and size[1] is not None:
        return size[1]
    if not is_scripting():
        if isinstance(edges, Graph):
            return edges.columns if is_reversed else edges.rows
        known = getattr(edges, "num_rows" if is_reversed else "num_cols", None)  # To an EdgeIndex.
        if known is not None:
            return int(known)
    if isinstance(edges, SparseTensor):
        return edges.size(0)
    return edges.size(0) if isinstance(edges, Tensor) and edges.layout != torch.strided else sources


def check_size(size: tuple[int, int], sources: int, targets: int) -> None:
    """Outside TorchScript, either may be None."""
    if (size[0] is not None and size[0] != sources) or (size[1] is not None and size[1] != targets):
        raise Error(f"size is {size}, but x has {sources} sources and {targets} targets")


def linear(inputs: int, outputs: int, bias: bool) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias) if inputs > 0 else LazyGlorotLinear(outputs, bias)


class LazyGlorotLinear(LazyLinear):
    def reset_parameters(self) -> None:
        _reset_linear(self)


def _reset_linear(layer: nn.Linear) -> None:
    if nn.parameter.is_lazy(layer.weight) or layer.weight.numel() == 0:
        return
    _glorot(layer.weight)
    if layer.bias is not None:
        bound = 1 / math.sqrt(layer.weight.shape[1])
        nn.init.uniform_(layer.bias, -bound, bound)


def _glorot(parameter: Tensor) -> None:
    """PyTorch's own would take a third dimension for a kernel's."""
    bound = math.sqrt(6 / (parameter.shape[-2] + parameter.shape[-1]))
    nn.init.uniform_(parameter, -bound, bound)
