"""PyTorch Geometric's TransformerConv, on sparse attention.

A call takes the first of three paths that can serve it:

    fused       the kernels, which sum the messages and store neither them nor the weights
    plain       PyTorch's operators, for the weights, another aggregation, a wide head, or TorchScript
    propagate   PyTorch Geometric's own steps, for whatever watches or changes them: explainers, hooks and subclasses
"""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Optional

import torch
from torch import Tensor, nn
from torch.jit import is_scripting  # type: ignore[attr-defined]

from .._calls import all_are_hooked, hook_tables, is_traced
from .._core import Error
from .call import attend
from .graph import Graph, check_edge_index, prepared, prepared_handle
from .host import softmax
from .message_passing import (
    HAS_GEOMETRIC,
    Adjacency,
    MessagePassing,
    SparseTensor,
    SumAggregation,
    checked_edge_index,
    edge_index_in,
    edge_index_of,
    features_in,
    is_rebuilt_from,
)
from .operands import LARGEST_HEAD_DIM, Edges

if TYPE_CHECKING:
    from typing import overload
else:
    from torch.jit import _overload_method as overload

# PyTorch Geometric reads the annotations of `message`, and fails on `X | None`.
OptionalTensor = Optional[Tensor]  # noqa: UP045

FLOWS = ("source_to_target", "target_to_source")
STEPS = ("propagate", "message", "aggregate", "message_and_aggregate", "update")


class TransformerConv(MessagePassing):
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
        *,
        aggr: Any = "add",
        aggr_kwargs: dict[str, Any] | None = None,
        flow: str = "source_to_target",
        decomposed_layers: int = 1,
    ) -> None:
        if flow not in FLOWS:
            raise Error(f"flow is {flow!r}, but must be {FLOWS[0]!r} or {FLOWS[1]!r}")
        if decomposed_layers != 1:
            raise Error(f"decomposed_layers is {decomposed_layers}, but must be 1: a score needs all of its head")
        if out_channels < 1:
            raise Error(f"out_channels is {out_channels}, but a head has at least one channel")
        super().__init__(aggr, aggr_kwargs=aggr_kwargs, flow=flow, node_dim=0)
        self.in_channels = in_channels
        self.out_channels = out_channels
        self.heads = heads
        self.concat = concat
        self.beta = beta and root_weight
        self.dropout = dropout
        self.edge_dim = edge_dim
        self.root_weight = root_weight
        self._alpha: Tensor | None = None  # The weights, for as long as a hook on `message` may want them.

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
        super().reset_parameters()
        for layer in self.modules():
            if isinstance(layer, nn.Linear):
                layer.reset_parameters()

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
            edge_index: [2, edges], a sparse adj_t, or a Graph. A tensor is prepared once for all layers, each of which
                then waits for the GPU to confirm that it has not changed. A Graph avoids that.
            edge_attr: [edges, edge_dim].
            return_attention_weights: Unless None, the result is `(out, (edge_index, weights))`, with [edges, heads]
                weights from before the dropout. False counts too, as in PyTorch Geometric.
        """
        if isinstance(x, Tensor):
            x_source, x_target = x, x
        else:
            x_source, x_target = x
        weights: Tensor | None = None
        if is_scripting():
            q, k, v, skip = self._project_apart(x_source, x_target)
            ids = edge_index_of(edge_index, self.flow == "target_to_source")  # type: ignore[arg-type]
            edge_attr = features_in(edge_index, edge_attr)  # type: ignore[arg-type]
            out, weights = self._attend_plainly(q, k, v, ids, edge_attr)
        else:
            q, k, v, skip = self._project(x_source, x_target)
            out, weights = self._attend(q, k, v, edge_index, edge_attr, return_attention_weights is not None)

        out = out.flatten(1) if self.concat else out.mean(1)
        if skip is None:
            out = out.clone()  # The backward pass reads attention's result, and the caller may change ours in place.
        elif self.lin_beta is None:
            out = out + skip
        else:
            gate = self.lin_beta(torch.cat([out, skip, out - skip], dim=-1)).sigmoid()
            out = gate * skip + (1 - gate) * out

        if return_attention_weights is None:
            return out
        assert weights is not None
        if isinstance(edge_index, SparseTensor):
            return out, edge_index.set_value(weights, layout="coo")
        else:  # TorchScript leaves out a branch that the types rule out, but not what follows a return.
            return out, (edge_index, weights)  # type: ignore[return-value]

    def message(
        self,
        query_i: Tensor,
        key_j: Tensor,
        value_j: Tensor,
        edge_attr: OptionalTensor,
        index: Tensor,
        ptr: OptionalTensor,
        size_i: int,
    ) -> Tensor:
        """The step of `propagate`, with the arguments that hooks on PyTorch Geometric's layer see."""
        messages, self._alpha = self._messages(query_i, key_j, value_j, edge_attr, index, size_i)
        # to_hetero_with_bases sets this, and its hook takes the last dimension but one for the edges.
        return messages.flatten(1) if hasattr(self, "_edge_type") else messages

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.in_channels}, {self.out_channels}, heads={self.heads})"

    def __getstate__(self) -> dict[str, Any]:
        """It leaves out PyTorch Geometric's objects, so that the pickle opens with or without that package."""
        state: dict[str, Any] = super().__getstate__()
        state.pop("inspector", None)
        if is_rebuilt_from(self.aggr, self.aggr_module):
            state["_modules"] = {name: module for name, module in self._modules.items() if name != "aggr_module"}
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        aggr = "add" if "aggr_module" in state["_modules"] else state.get("aggr", "add")
        MessagePassing.__init__(self, aggr, node_dim=0)
        nn.Module.__setstate__(self, state | {"_modules": self._modules | state["_modules"], "_explain": None})
        self._alpha = None
        if "_edge_mask" in self._parameters:  # An explainer made it one, and the default would hide it.
            self.__dict__.pop("_edge_mask", None)
        if HAS_GEOMETRIC:
            self.explain = state.get("_explain")  # Setting it informs the new inspector.

    def __prepare_scriptable__(self) -> "TransformerConv":
        if self._is_watched():
            raise Error("TorchScript would skip this TransformerConv's edge mask, message hooks or overridden steps")
        return self

    def _set_jittable_templates(self, raise_on_error: bool = False) -> None:
        """TorchScript never sees `propagate`, so none need be generated. A subclass of one would also ignore masks."""

    def _is_watched(self) -> bool:
        """Whether something must see the steps of `propagate`, or has replaced one."""
        if not HAS_GEOMETRIC:
            return False
        cls, own = type(self), self.__dict__
        return bool(
            self.explain
            or self._propagate_forward_pre_hooks
            or self._propagate_forward_hooks
            or self._message_forward_pre_hooks
            or self._message_forward_hooks
            or self._aggregate_forward_pre_hooks
            or self._aggregate_forward_hooks
            or "message" in own
            or "aggregate" in own
            or "update" in own
            or "propagate" in own
            or (cls is not TransformerConv and any(getattr(cls, s) is not getattr(TransformerConv, s) for s in STEPS))
        )

    def _sums(self) -> bool:
        aggregation = self._modules.get("aggr_module")
        return type(aggregation) is SumAggregation and not any(hook_tables(aggregation))

    def _project(self, x_source: Tensor, x_target: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """q, k, v and the skip connection."""
        if x_source is None or x_target is None:
            raise Error("x is a pair with a None, but attention needs features of both the sources and the targets")
        if x_source.dim() != 2 or x_target.dim() != 2:
            wrong = x_source if x_source.dim() != 2 else x_target
            raise Error(f"x is {list(wrong.shape)}, but must be [nodes, in_channels]; join a batch into one graph")
        modules = self._modules  # nn.Module's own look-up of these is slow.
        layers = [modules["lin_query"], modules["lin_key"], modules["lin_value"]]
        if self.root_weight and self.concat:
            layers.append(modules["lin_skip"])
        # One product has a third of the launches, which are what a step on small graphs waits for.
        if x_source is not x_target or (joined := _joined(layers, x_source)) is None:
            return self._project_apart(x_source, x_target)
        q, k, v, *skip = joined.view(-1, len(layers), self.heads, self.out_channels).unbind(1)
        if skip:
            return q, k, v, skip[0].flatten(1)
        return q, k, v, self.lin_skip(x_target) if self.root_weight else None

    def _project_apart(self, x_source: Tensor, x_target: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        q = self.lin_query(x_target).view(-1, self.heads, self.out_channels)
        k = self.lin_key(x_source).view(-1, self.heads, self.out_channels)
        v = self.lin_value(x_source).view(-1, self.heads, self.out_channels)
        return q, k, v, self.lin_skip(x_target) if self.root_weight else None

    def _attend(
        self, q: Tensor, k: Tensor, v: Tensor, edges: Adjacency, edge_attr: Tensor | None, with_weights: bool
    ) -> tuple[Tensor, Tensor | None]:
        """[rows, heads, d], and the weights unless the kernels ran."""
        is_watched, is_reversed = self._is_watched(), self.flow == "target_to_source"
        is_fused = not with_weights and not is_watched and self.out_channels <= LARGEST_HEAD_DIM and self._sums()
        if isinstance(edges, Graph):
            if is_fused and not is_reversed:
                return self._attend_fused(q, k, v, edges._handle if is_traced(q) else edges._edges, edge_attr), None
            edges = edge_index_in(edges, q, k, is_reversed)
            edges = edges.clone() if is_watched else edges  # A hook may write to it.
        ids = checked_edge_index(edges, q, k, is_reversed)
        edge_attr = features_in(edges, edge_attr)
        if is_fused:
            rows, columns = q.shape[0], k.shape[0]
            if is_traced(q):
                return self._attend_fused(q, k, v, prepared_handle(ids, rows, columns), edge_attr), None
            return self._attend_fused(q, k, v, prepared(edges, ids, rows, columns, is_reversed), edge_attr), None
        check_edge_index(ids)
        if not is_watched:
            return self._attend_plainly(q, k, v, ids, edge_attr)
        out = self.propagate(edges, query=q, key=k, value=v, edge_attr=edge_attr)  # type: ignore[operator]
        weights, self._alpha = self._alpha, None
        return (out.unflatten(1, (self.heads, -1)) if out.dim() == 2 else out).to(v.dtype), weights

    def _attend_fused(self, q: Tensor, k: Tensor, v: Tensor, graph: Edges | Tensor, edge_attr: Tensor | None) -> Tensor:
        features = self._edge_features(edge_attr)
        return attend(q, k, v, graph, None, None, features, features, self.dropout if self.training else 0.0)

    def _attend_plainly(
        self, q: Tensor, k: Tensor, v: Tensor, ids: Tensor, edge_attr: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        sources, targets, rows = ids[0].long(), ids[1].long(), q.shape[0]
        # Widened before they are gathered, so that their gradients are summed in float32 too.
        queries = _widened(q).index_select(0, targets)
        keys, values = _widened(k).index_select(0, sources), _widened(v).index_select(0, sources)
        messages, weights = self._messages(queries, keys, values, edge_attr, targets, rows)
        return self.aggregate(messages, targets, None, rows).to(v.dtype), weights

    def _messages(
        self, queries: Tensor, keys: Tensor, values: Tensor, edge_attr: Tensor | None, targets: Tensor, rows: int
    ) -> tuple[Tensor, Tensor]:
        """What each edge sends, and its weights. Like the kernels, it works in at least float32."""
        keys, values, features = _widened(keys), _widened(values), self._edge_features(edge_attr)
        if features is not None:
            keys, values = keys + features, values + features
        weights = softmax(1 / math.sqrt(self.out_channels) * (queries * keys).sum(-1), targets.long(), rows)
        messages = nn.functional.dropout(weights, float(self.dropout), self.training)[..., None] * values
        if not is_scripting():
            messages = _in_dtype_of(self.aggr_module, messages)
        return messages, weights

    def _edge_features(self, edge_attr: Tensor | None) -> Tensor | None:
        if self.lin_edge is None:
            if edge_attr is not None:
                raise Error("TransformerConv cannot honour edge_attr unless it is made with edge_dim")
            return None
        else:
            if edge_attr is None:
                raise Error(f"edge_attr is missing, but the layer was made with edge_dim={self.edge_dim}")
            return self.lin_edge(edge_attr).view(-1, self.heads, self.out_channels)  # type: ignore[no-any-return]


def _widened(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def _in_dtype_of(aggregation: nn.Module | None, messages: Tensor) -> Tensor:
    """One with parameters takes only their dtype."""
    parameter = None if aggregation is None else next(aggregation.parameters(), None)
    return messages if parameter is None else messages.to(parameter.dtype)


def _linear(inputs: int, outputs: int, bias: bool) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias) if inputs > 0 else nn.LazyLinear(outputs, bias)


def _joined(layers: Sequence[nn.Module | None], x: Tensor) -> Tensor | None:
    """The layers' results side by side, unless one must be called: a lazy, hooked or replaced one, as with LoRA."""
    weights: list[Tensor] = []
    biases: list[Tensor] = []
    if all_are_hooked():
        return None
    for layer in layers:
        if type(layer) is not nn.Linear or any(hook_tables(layer)) or "forward" in layer.__dict__:
            return None
        parameters = layer._parameters
        if type(weight := parameters.get("weight")) is not nn.Parameter or "bias" not in parameters:
            return None
        weights.append(weight)
        if (bias := parameters["bias"]) is not None:
            biases.append(bias)
    if 0 < len(biases) < len(layers):
        return None
    return nn.functional.linear(x, torch.cat(weights), torch.cat(biases) if biases else None)
