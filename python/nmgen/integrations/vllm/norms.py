"""A compiler pass, which gives the norms ahead of converted layers to nmgen, and passes codes between those."""

import inspect
from typing import Any

import torch
from torch import fx
from vllm.compilation.passes.inductor_pass import InductorPass
from vllm.platforms import current_platform

from ..._norm import call, rewriting
from ..._norm.rewriting import FoundNorm, pass_codes_between_products, replace_norm


def add_norm_pass(vllm_config: Any) -> None:
    """It runs after vLLM's own fusions, such as of a norm with an all-reduce. vLLM has room for one such pass."""
    vllm_config.compilation_config.inductor_compile_config.setdefault(current_platform.pass_key, NormPass())


class NormPass(InductorPass):
    def __call__(self, graph: fx.Graph) -> None:
        for node in list(graph.nodes):
            if found := _norm_at(node):
                replace_norm(found, before=node)
        pass_codes_between_products(graph)

    def uuid(self) -> str:
        return self.hash_source(inspect.getsource(call), inspect.getsource(rewriting), NormPass, _norm_at)  # type: ignore[no-any-return]


def _norm_at(node: Any) -> FoundNorm | None:
    """One that takes its variance from only some features has a further argument."""
    if node.kwargs:
        return None
    if node.target is torch.ops.vllm_ir.rms_norm.default and not any(node.args[3:]):
        x, weight, eps = node.args[:3]
        return FoundNorm(node, x, weight, eps)
    if node.target is torch.ops.vllm_ir.fused_add_rms_norm.default and not any(node.args[4:]):
        x, residual, weight, eps = node.args[:4]
        outputs = {user.args[1]: user for user in node.users}
        return FoundNorm(outputs[0], x, weight, eps, residual, outputs.get(1)) if 0 in outputs else None
    return None
