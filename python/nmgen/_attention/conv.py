"""What the attention layers of PyTorch Geometric have in common, on sparse attention.

A call takes the first of three paths that can serve it:

    fused       the kernels, which sum the messages and never store them
    plain       PyTorch's operators, for another aggregation, a wide head, TorchScript, torch.func or forward mode
    propagate   PyTorch Geometric's own steps, for whatever watches or changes them: explainers, hooks and subclasses
"""

from abc import abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Optional

import torch
from torch import Tensor, nn
from torch.jit import is_scripting  # type: ignore[attr-defined]

from .._calls import all_are_hooked, hook_tables, is_forward_mode, is_traced, is_transformed
from .._core import Error
from .graph import Graph, prepared, prepared_handle
from .message_passing import (
    HAS_GEOMETRIC,
    Adjacency,
    MessagePassing,
    SumAggregation,
    check_nodes,
    checked_edge_index,
    is_rebuilt_from,
)
from .operands import LARGEST_HEAD_DIM, Edges, Kind

if TYPE_CHECKING:
    from typing import overload as overload
else:
    from torch.jit import _overload_method as overload  # noqa: F401

# PyTorch Geometric reads the annotations of a layer's steps, and fails on `X | None`.
OptionalTensor = Optional[Tensor]  # noqa: UP045
OptionalInt = Optional[int]  # noqa: UP045

FLOWS = ("source_to_target", "target_to_source")
STEPS = ("propagate", "message", "aggregate", "message_and_aggregate", "update", "edge_updater", "edge_update")


class AttentionConv(MessagePassing):
    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if cls.__module__.startswith("nmgen."):
            cls._own_class = cls  # type: ignore[attr-defined]

    def __init__(
        self,
        in_channels: int | tuple[int, int],
        out_channels: int,
        heads: int,
        concat: bool,
        dropout: float,
        edge_dim: int | None,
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
        self.dropout = dropout
        self.edge_dim = edge_dim
        self._alpha: Tensor | None = None  # The weights, for as long as a hook on `message` may want them.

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

    def __prepare_scriptable__(self) -> "AttentionConv":
        if self._is_watched():
            name = type(self).__name__
            raise Error(f"TorchScript would skip this {name}'s edge mask, message hooks or overridden steps")
        return self

    def _set_jittable_templates(self, raise_on_error: bool = False) -> None:
        """TorchScript never sees `propagate`, so none need be generated. A subclass of one would also ignore masks."""

    @abstractmethod
    def _kinds(self, plainest: Kind) -> list[Kind]:
        """Those of the calls that drop nothing and return no weights."""

    def _is_watched(self) -> bool:
        """Whether something must see the steps of `propagate`, or has replaced one."""
        if not HAS_GEOMETRIC:
            return False
        cls, ours, own = type(self), self._own_class, self.__dict__
        return bool(
            self.explain
            or self._propagate_forward_pre_hooks
            or self._propagate_forward_hooks
            or self._message_forward_pre_hooks
            or self._message_forward_hooks
            or self._aggregate_forward_pre_hooks
            or self._aggregate_forward_hooks
            or self._edge_update_forward_pre_hooks
            or self._edge_update_forward_hooks
            or "message" in own
            or "aggregate" in own
            or "update" in own
            or "propagate" in own
            or "edge_update" in own
            or "edge_updater" in own
            or (cls is not ours and any(getattr(cls, step) is not getattr(ours, step) for step in STEPS))  # type: ignore[comparison-overlap]
        )

    def _suits_kernels(self) -> bool:
        aggregation = self._modules.get("aggr_module")
        is_sum = type(aggregation) is SumAggregation and not any(hook_tables(aggregation))
        return is_sum and self.out_channels <= LARGEST_HEAD_DIM and not is_forward_mode() and not is_transformed()

    def _is_reversed(self) -> bool:
        return self.flow == "target_to_source"

    def _prepared(self, edges: Adjacency, q: Tensor, k: Tensor) -> Edges | Tensor:
        """The graph as `attend` takes it."""
        is_reversed = self._is_reversed()
        if isinstance(edges, Graph) and not is_reversed:
            if is_traced(q):  # Reading its sizes would tie compiled code to them.
                return edges._handle
            check_nodes(edges, q, k, is_reversed)
            return edges._edges
        ids, rows, columns = checked_edge_index(edges, q, k, is_reversed), q.shape[0], k.shape[0]
        return prepared_handle(ids, rows, columns) if is_traced(q) else prepared(edges, ids, rows, columns, is_reversed)

    def _for_aggregation(self, messages: Tensor) -> Tensor:
        """An aggregation with parameters takes only their dtype."""
        if is_scripting():
            return messages
        else:  # TorchScript compiles what follows a return.
            parameters = [] if self.aggr_module is None else list(self.aggr_module.parameters())
            return messages.to(parameters[0].dtype) if parameters else messages


class LazyLinear(nn.LazyLinear):
    """Like PyTorch Geometric's, it has its bias from the start, so state dicts fit both even if it was never called."""

    def __init__(self, outputs: int, bias: bool) -> None:
        super().__init__(outputs, bias=False)
        if bias:
            self.bias = nn.Parameter(torch.zeros(outputs))  # type: ignore[assignment]

    def initialize_parameters(self, input: Tensor) -> None:
        if self.has_uninitialized_params():
            self.in_features = input.shape[-1]
            self.weight.materialize((self.out_features, self.in_features))
            self.reset_parameters()
        super().initialize_parameters(input)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        if isinstance(state.get(prefix + "bias"), nn.UninitializedParameter):  # As PyTorch's own saves it.
            state[prefix + "bias"] = self.bias
        super()._load_from_state_dict(state, prefix, *others)
        if not self.has_uninitialized_params():
            self(self.weight.detach()[:0])  # Only a call makes it an nn.Linear, whose weight the layers may read.


def check_features(x: Tensor | None) -> None:
    if x is None:
        raise Error("x is a pair with a None, but this attention needs features of both the sources and the targets")
    if x.dim() != 2:
        raise Error(f"x is {list(x.shape)}, but must be [nodes, in_channels]; join a batch into one graph")


def widened(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def bare_parameters(layer: nn.Module | None) -> tuple[Tensor, Tensor | None] | None:
    """Its weight and bias, unless it must be called: a lazy, hooked or replaced one, as with LoRA."""
    if type(layer) is not nn.Linear or any(hook_tables(layer)) or "forward" in layer.__dict__ or all_are_hooked():
        return None
    parameters = layer._parameters
    if type(weight := parameters.get("weight")) is not nn.Parameter or "bias" not in parameters:
        return None
    return weight, parameters["bias"]


def joined(layers: Sequence[nn.Module | None], x: Tensor) -> Tensor | None:
    """The layers' results side by side, if one product can give them. Steps on small graphs wait for launches."""
    weights: list[Tensor] = []
    biases: list[Tensor] = []
    for layer in layers:
        if (parameters := bare_parameters(layer)) is None:
            return None
        weights.append(parameters[0])
        if parameters[1] is not None:
            biases.append(parameters[1])
    if 0 < len(biases) < len(layers):
        return None
    return nn.functional.linear(x, torch.cat(weights), torch.cat(biases) if biases else None)
