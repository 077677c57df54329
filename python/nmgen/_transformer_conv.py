"""PyTorch Geometric's TransformerConv, on sparse attention."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from . import _graph_cache
from ._attention import attend, is_traced
from ._attention_call import LARGEST_HEAD_DIM
from ._core import Error
from ._edges import Edges, plain_ids
from ._graph import Graph
from ._hooks import hook_tables

# Arguments of PyTorch Geometric's MessagePassing, and the values that describe what the kernels do.
MESSAGE_PASSING: dict[str, tuple[Any, ...]] = {
    "aggr": ("add", "sum"),
    "aggr_kwargs": (None, {}),
    "flow": ("source_to_target",),
    "decomposed_layers": (1,),
}


class TransformerConv(nn.Module):
    """The layer of that name in PyTorch Geometric, with its arguments and its state dict.

    A size of -1, for `in_channels` or `edge_dim`, is taken from the first input.
    """

    def __init__(
        self,
        in_channels: int | tuple[int, int],
        out_channels: int,
        heads: int = 1,
        concat: bool = True,
        beta: bool = False,
        dropout: float = 0.0,
        edge_dim: int | None = None,
        bias: bool = True,
        root_weight: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__()
        for name, value in kwargs.items():
            if name not in MESSAGE_PASSING:
                raise Error(f"TransformerConv has no argument {name}")
            if value not in MESSAGE_PASSING[name]:
                raise Error(f"TransformerConv cannot honour {name}={value!r}, only {MESSAGE_PASSING[name][0]!r}")
        if not 1 <= out_channels <= LARGEST_HEAD_DIM:
            raise Error(f"out_channels is {out_channels}, but a head has from 1 to {LARGEST_HEAD_DIM} channels")
        self.in_channels = in_channels
        self.out_channels = out_channels
        self.heads = heads
        self.concat = concat
        self.beta = beta and root_weight
        self.dropout = dropout
        self.edge_dim = edge_dim
        self.root_weight = root_weight

        of_source, of_target = (in_channels, in_channels) if isinstance(in_channels, int) else in_channels
        width = heads * out_channels
        out_width = width if concat else out_channels
        # An optimiser's state follows this order. PyTorch Geometric has lin_skip even without a root weight.
        self.lin_key = _linear(of_source, width, bias)
        self.lin_query = _linear(of_target, width, bias)
        self.lin_value = _linear(of_source, width, bias)
        self.lin_edge = None if edge_dim is None else _linear(edge_dim, width, bias=False)
        self.lin_skip = _linear(of_target, out_width, bias)
        self.lin_beta = _linear(3 * out_width, 1, bias=False) if self.beta else None

    def reset_parameters(self) -> None:
        for layer in self.modules():
            if isinstance(layer, nn.Linear):
                layer.reset_parameters()

    def forward(
        self,
        x: Tensor | tuple[Tensor, Tensor],
        edge_index: Tensor | Graph,
        edge_attr: Tensor | None = None,
        return_attention_weights: bool | None = None,
    ) -> Tensor:
        """
        Args:
            x: [nodes, in_channels], or a pair: that of the sources, and that of the targets.
            edge_index: [2, edges], a sparse adj_t in COO or CSR, or a Graph. A tensor is prepared once for all layers.
            edge_attr: [edges, edge_dim].
            return_attention_weights: Must be None, since the weights are never stored.
        """
        if return_attention_weights is not None:
            raise Error("TransformerConv cannot honour return_attention_weights, since it never stores the weights")
        x_source, x_target = (x, x) if isinstance(x, Tensor) else x
        if x_source is None or x_target is None:
            raise Error("x is a pair with a None, but attention needs features of both the sources and the targets")
        if x_source.dim() != 2 or x_target.dim() != 2:
            wrong = x_source if x_source.dim() != 2 else x_target
            raise Error(f"x is {list(wrong.shape)}, but must be [nodes, in_channels]; join a batch into one graph")
        q, k, v, skip = self._project(x_source, x_target)
        features = self._edge_features(edge_attr)
        graph = _graph_for(edge_index, q, k)
        out = attend(q, k, v, graph, None, None, features, features, self.dropout if self.training else 0.0)

        out = out.flatten(1) if self.concat else out.mean(1)
        if skip is None:
            return out.clone()  # The backward pass reads attention's result, and the caller may change ours in place.
        if self.lin_beta is None:
            return out + skip
        gate: Tensor = self.lin_beta(torch.cat([out, skip, out - skip], dim=-1)).sigmoid()
        return gate * skip + (1 - gate) * out

    def extra_repr(self) -> str:
        return f"{self.in_channels}, {self.out_channels}, heads={self.heads}"

    def _project(self, x_source: Tensor, x_target: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """q, k, v and the skip connection."""
        head_shape = (self.heads, self.out_channels)
        layers = [self.lin_query, self.lin_key, self.lin_value]
        if self.root_weight and self.concat:
            layers.append(self.lin_skip)
        if x_source is x_target and (joined := _joined(layers, x_source)) is not None:
            # One product has a third of the launches, which are what a step on small graphs waits for.
            q, k, v, *skip = joined.view(-1, len(layers), *head_shape).unbind(1)
            if skip:
                return q, k, v, skip[0].flatten(1)
        else:
            q = self.lin_query(x_target).view(-1, *head_shape)
            k = self.lin_key(x_source).view(-1, *head_shape)
            v = self.lin_value(x_source).view(-1, *head_shape)
        return q, k, v, self.lin_skip(x_target) if self.root_weight else None

    def _edge_features(self, edge_attr: Tensor | None) -> Tensor | None:
        if self.lin_edge is None:
            if edge_attr is not None:
                raise Error("TransformerConv cannot honour edge_attr unless it is made with edge_dim")
            return None
        if edge_attr is None:
            raise Error(f"edge_attr is missing, but the layer was made with edge_dim={self.edge_dim}")
        return self.lin_edge(edge_attr).view(-1, self.heads, self.out_channels)  # type: ignore[no-any-return]


def _linear(inputs: int, outputs: int, bias: bool) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias) if inputs > 0 else nn.LazyLinear(outputs, bias)


def _joined(layers: Sequence[nn.Linear], x: Tensor) -> Tensor | None:
    """The layers' results side by side, unless one must be called: a lazy, hooked or replaced one, as with LoRA."""
    weights: list[Tensor] = []
    biases: list[Tensor] = []
    for layer in layers:
        if type(layer) is not nn.Linear or any(hook_tables(layer)) or "forward" in layer.__dict__:
            return None
        parameters = layer._parameters  # nn.Module's own look-up of these is slow.
        if type(weight := parameters.get("weight")) is not nn.Parameter or "bias" not in parameters:
            return None
        weights.append(weight)
        if (bias := parameters["bias"]) is not None:
            biases.append(bias)
    if 0 < len(biases) < len(layers):
        return None
    return nn.functional.linear(x, torch.cat(weights), torch.cat(biases) if biases else None)


def _graph_for(edge_index: Tensor | Graph, q: Tensor, k: Tensor) -> Edges | Tensor:
    if isinstance(edge_index, Graph):
        return edge_index._handle if is_traced(q) else edge_index._edges
    if not isinstance(edge_index, Tensor):
        raise Error(f"edge_index must be a tensor or an nmgen.Graph, and is a {type(edge_index).__name__}")
    if is_traced(q):
        return _graph_cache.prepared_handle(plain_ids(edge_index), q.shape[0], k.shape[0])  # type: ignore[no-any-return]
    return _graph_cache.prepared(edge_index, q.shape[0], k.shape[0])
