"""Batches for the tests of the engine layouts."""

import dataclasses
import inspect

import numpy as np

from kdtr import layouts, reference

VARIANTS = [
    *((name, {}) for name in layouts.__all__),
    ("sglang_accept", {"width": 2}),
    ("sglang_accept", {"width": 300}),
    ("transformers_inputs", {"dtype": "bfloat16", "left_padded": True}),
    ("transformers_inputs", {"dtype": "float16"}),
    ("transformers_inputs", {"left_padded": True, "window": 2}),
    ("sglang_full_mask", {"window": 2**31 - 1}),
    ("sglang_full_mask", {"window": 1}),
    ("flashinfer_mask", {"window": 12}),
    ("flashinfer_mask", {"window": 1003}),
]
VARIANT_IDS = ["-".join(map(str, (name, *options.values()))) for name, options in VARIANTS]


def scene(slots, prefixes, max_prefix=None, seed=0):
    """Every layout function's arguments. Trees are full, cut to half, and absent, in turn.

    The last two kinds only have their count lowered, which leaves stale nodes in their padding.
    """
    rng = np.random.default_rng(seed)
    batch, depth, width = len(prefixes), 6, 4
    log_probs = -np.sort(rng.exponential(size=(batch, depth, width)))
    ids = np.broadcast_to(np.arange(1, 1 + depth * width).reshape(depth, width), log_probs.shape)
    tree = reference.tree_build(log_probs, ids, np.full(batch, 99), slots - 1)
    predicted = np.full((batch, slots), 77)
    counts = np.resize([slots, -(-slots // 2), 0], batch).astype(np.int32)
    for b, count in enumerate(counts):
        node = count - 1
        while node > 0:  # the target leads to the last node
            predicted[b, tree.parents[b, node]] = tree.tokens[b, node]
            node = tree.parents[b, node]
    links = (np.where(x < counts[:, None], x, -1) for x in (tree.next_token, tree.next_sibling))
    return {
        "tree": dataclasses.replace(tree, num_nodes=counts),
        "acceptance": reference.tree_accept(tree.tokens, *links, counts, predicted),
        "prefix_len": np.array(prefixes, np.int32),
        "max_prefix": max(prefixes, default=0) if max_prefix is None else max_prefix,
    }


def call(module, name, arguments, **options):
    """Call a layout function with those of `arguments` that it takes."""
    function = getattr(module, name)
    taken = inspect.signature(function).parameters
    return function(**{key: value for key, value in arguments.items() if key in taken}, **options)


def changed(arguments, result, **fields):
    return arguments | {result: dataclasses.replace(arguments[result], **fields)}
