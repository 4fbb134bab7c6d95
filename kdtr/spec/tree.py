"""Building a draft tree, and walking it."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from kdtr.errors import InputError
from kdtr.spec.call import Call
from kdtr.spec.limits import (
    INT64_MAX,
    MAX_DEPTH,
    MAX_GPU_BUDGET,
    MAX_LATTICE_WIDTH,
    MAX_REFERENCE_BUDGET,
    MAX_WIDTH,
)
from kdtr.spec.masks import mask_words
from kdtr.spec.op import Field, Limit, OpSpec, Role, chain

DEPTH = Limit(0, MAX_DEPTH, meaning="the depth")
NODES = Limit(1, MAX_REFERENCE_BUDGET + 1, gpu=(1, MAX_GPU_BUDGET + 1), meaning="the node count")
ANY_NODES = NODES._replace(low=0, high=Limit().high)  # where only the kernels have a limit
NODE_COUNT = Limit(0, within="N")

NUM_NODES = Field("num_nodes", np.int32, "B")
TOKENS = Field("tokens", np.int32, "B N")
DEPTHS = Field("depths", np.int32, "B N")
LINKS = Field("next_token", np.int32, "B N"), Field("next_sibling", np.int32, "B N")
VISIBILITY = Field("visibility", np.uint32, "B N W", Role.MASK)
ROOT_TOKEN = Field("root_token", np.int32, "B")
MAX_COMMIT = Field("max_commit", np.int32, "B", optional=True)
MAX_NODES = Field("max_nodes", np.int32, "B", optional=True)
ACCEPTED_PATH = Field("accepted_path", np.int32, "B N")
PROPOSED = Field("proposed", np.int32, "B N")
COMMIT_LEN = Field("commit_len", np.int32, "B")


def mask_width(sizes: Mapping[str, int]) -> int:
    return mask_words(sizes["N"])


def _table_not_swapped(call: Call) -> None:
    scores, ids = (call.values.get(name) for name in ("top_log_probs", "top_token_ids"))
    if scores is None or ids is None or 0 in ids.shape:
        return
    if "int" in str(scores.dtype) and "float" in str(ids.dtype):
        raise InputError(
            "top_log_probs holds integers and top_token_ids holds reals: the first two arguments "
            "are swapped (log-probs come first)"
        )


TREE_BUILD = OpSpec(
    "tree_build",
    inputs=(
        Field("top_log_probs", np.float32, "B D K"),
        Field("top_token_ids", np.int32, "B D K"),
        ROOT_TOKEN,
        Field("budget", np.int32),
        Field("min_score", np.float32, optional=True),
        Field("pad_token", np.int32, optional=True, default=-1),
        MAX_NODES,
    ),
    outputs=(
        NUM_NODES,
        Field("tokens", np.int32, "B N", length="num_nodes", padding="pad_token"),
        Field("parents", np.int32, "B N", length="num_nodes", padding=-1),
        Field("depths", np.int32, "B N", optional=True, length="num_nodes"),
        Field("scores", np.float64, "B N", optional=True, length="num_nodes", padding=-np.inf),
        Field("next_token", np.int32, "B N", optional=True, length="num_nodes", padding=-1),
        Field("next_sibling", np.int32, "B N", optional=True, length="num_nodes", padding=-1),
        Field("visibility", np.uint32, "B N W", Role.MASK, optional=True, length="num_nodes"),
    ),
    limits={
        "D": DEPTH,
        "K": Limit(0, MAX_WIDTH, meaning="the table's width"),
        "budget": Limit(0, MAX_REFERENCE_BUDGET, gpu=(0, MAX_GPU_BUDGET)),
        "max_nodes": Limit(1, within="N"),
    },
    derived={"N": lambda sizes: sizes["budget"] + 1, "W": mask_width},
    rules=(_table_not_swapped,),
)

TREE_BUILD_LATTICE = OpSpec(
    "tree_build_lattice",
    inputs=(Field("edge_log_probs", np.float32, "B D K K"), *TREE_BUILD.inputs[1:]),
    outputs=TREE_BUILD.outputs,
    limits={
        **TREE_BUILD.limits,
        "K": Limit(0, MAX_LATTICE_WIDTH, meaning="the lattice's width"),
    },
    derived=TREE_BUILD.derived,
)

TREE_ACCEPT = OpSpec(
    "tree_accept",
    inputs=(
        TOKENS,
        *LINKS,
        NUM_NODES,
        Field("target_predict", np.int32, "B N"),
        Field("stop_tokens", np.int32, "S", Role.SET, optional=True),
        MAX_COMMIT,
    ),
    outputs=(
        Field("accepted_path", np.int32, "B N", optional=True, length="accept_len", padding=-1),
        Field("accept_len", np.int32, "B"),
        Field("proposed", np.int32, "B N", length="commit_len", padding=-1),
        Field("commit_len", np.int32, "B", optional=True),
    ),
    limits={"N": NODES, "num_nodes": NODE_COUNT, "max_commit": Limit(0, INT64_MAX)},
)

_STEP = chain("greedy_step", TREE_BUILD, TREE_ACCEPT)
# `max_nodes` is last, since callers of `torch.ops.kdtr` may pass the walk's options by position.
GREEDY_STEP = replace(_STEP, inputs=sorted(_STEP.inputs, key=lambda field: field is MAX_NODES))
