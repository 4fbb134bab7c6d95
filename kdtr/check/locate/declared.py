"""What an op's declaration says about the arrays of one case."""

import numpy as np

from kdtr.fixtures.compare import Array, Marks
from kdtr.fixtures.op import Arrays
from kdtr.spec import Call, Field, OpSpec


def sizes_of(spec: OpSpec, inputs: Arrays) -> dict[str, int]:
    """The axes and integer scalars that a caller chooses, and the node count."""
    sizes = Call(spec, inputs).sizes
    pools = {each.indexes for each in spec.inputs}
    found = {n: x for n, x in sizes.items() if n not in spec.derived or n in inputs}
    scalars = {each.name for each in spec.inputs} - inputs.keys()  # which have their defaults
    return {name: size for name, size in found.items() if name not in pools | scalars}


def real_entries(spec: OpSpec, field: Field, shape: tuple[int, ...], arrays: Arrays) -> Marks:
    """Marks what is not padding, going by the lengths among `arrays`."""
    real = np.ones(shape, np.bool_)
    if field.length in arrays:
        slots = spec.by_request(field, real)
        past = np.arange(slots.shape[1]) >= np.reshape(arrays[field.length], (-1, 1))
        slots[np.broadcast_to(past, slots.shape[:2])] = False
    return real


# Quantities that are no argument, each with the arguments through which it can be changed.
DERIVED = {
    "depth": ("num_nodes", "N"),
    "keys read": ("prefix_len", "num_nodes", "N"),
    "shared pages": ("B", "prefix_len"),
}


def derived(arrays: Arrays, page_size: int | None) -> dict[str, Array]:
    """Each request's value of those quantities that the arrays have."""
    found = {} if (tree := depths(arrays)) is None else {"depth": tree.max(axis=1, initial=0)}
    if page_size and {"page_table", "prefix_len", "num_nodes"} <= arrays.keys():
        table, nodes = arrays["page_table"], arrays["num_nodes"]
        prefix = arrays["prefix_len"].astype(np.int64) * (nodes > 0)
        first = (prefix + 1 - arrays["window"]).clip(0) if "window" in arrays else 0 * prefix
        spans = zip(table, first // page_size, prefix // page_size, strict=True)
        pages = [np.unique(row[start:end]) for row, start, end in spans]
        ids, readers = np.unique(np.concatenate([table[:0, 0], *pages]), return_counts=True)
        found["keys read"] = prefix - first + nodes
        found["shared pages"] = np.array([np.isin(own, ids[readers > 1]).sum() for own in pages])
    return found


def depths(arrays: Arrays) -> Array | None:
    """[B, N]: each node's depth, and 0 in padding, if the arrays hold trees."""
    tree = arrays.get("parents", arrays.get("visibility"))
    if tree is None or tree.ndim != 3 - ("parents" in arrays) or "num_nodes" not in arrays:
        return None
    if arrays["num_nodes"].shape != tree.shape[:1] or tree.dtype.kind not in "iu":
        return None
    is_node = np.arange(tree.shape[1]) < np.reshape(arrays["num_nodes"], (-1, 1))
    if "parents" not in arrays:
        seen = np.unpackbits(np.ascontiguousarray(tree).view(np.uint8), axis=2).sum(axis=2)
        return np.where(is_node, seen.astype(np.int64) - 1, 0).clip(0)
    found, requests = np.zeros(tree.shape, np.int64), np.arange(len(tree))
    for node in range(1, tree.shape[1]):
        found[:, node] = (found[requests, tree[:, node].clip(0, node)] + 1) * is_node[:, node]
    return found
