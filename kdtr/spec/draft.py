"""From a drafter's logits to a tree, in one op."""

from dataclasses import replace

from kdtr.spec.call import Call
from kdtr.spec.limits import MAX_WIDTH
from kdtr.spec.logits import DRAFT_TOPK
from kdtr.spec.op import Limit, Role, chain
from kdtr.spec.tree import TREE_BUILD
from kdtr.spec.values import integer


def _k_within_vocabulary(call: Call) -> None:
    integer("k", call.sizes["k"], 0, min(call.sizes["V"], MAX_WIDTH))


_STAGES = chain("draft_tree", DRAFT_TOPK, TREE_BUILD)
_INPUTS = {field.name: field for field in _STAGES.inputs}

DRAFT_TREE = replace(
    _STAGES,
    inputs=[
        replace(_INPUTS[name], optional=True) if name == "k" else _INPUTS[name]
        for name in ("logits", "root_token", "budget", "k", "min_score", "pad_token", "max_nodes")
    ],
    outputs=[
        replace(field, role=Role.APPROXIMATE) if field.name == "scores" else field
        for field in TREE_BUILD.outputs
    ],
    # An option that overrides a derived axis is read before V is known, so a rule bounds it.
    limits={**_STAGES.limits, "k": Limit()},
    derived={
        **_STAGES.derived,
        "k": lambda sizes: min(sizes["budget"], sizes["V"], MAX_WIDTH),
        "K": lambda sizes: sizes["k"],
    },
    rules=[_k_within_vocabulary],
)
