"""Verifying a sampled step, by any lossless rule and with any random generator."""

import numpy as np

from kdtr.spec.logits import ANY_INT64, FILTER_AXES, FILTERS, VOCABULARY
from kdtr.spec.op import HALF_TYPES, Field, OpSpec
from kdtr.spec.tree import LINKS, NUM_NODES, TOKENS, TREE_ACCEPT

TREE_SAMPLE = OpSpec(
    "tree_sample",
    inputs=(
        TOKENS,
        *LINKS,
        NUM_NODES,
        Field("logits", np.float32, "B N V", other_types=HALF_TYPES, strided=True),
        Field("temperature", np.float32, "B"),
        Field("seed", np.int32, "B"),
        Field("draft_probs", np.float32, "B N V", optional=True),
        *FILTERS,
        *(field for field in TREE_ACCEPT.inputs if field.optional),
    ),
    outputs=TREE_ACCEPT.outputs,
    limits={**TREE_ACCEPT.limits, "V": VOCABULARY, "top_k": ANY_INT64, "seed": ANY_INT64},
    derived=FILTER_AXES,
)
