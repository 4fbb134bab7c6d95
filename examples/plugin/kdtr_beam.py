"""A kdtr plug-in with one op, `beam_tree`: a draft tree that is at most `width` nodes wide.

Each level keeps the `width` best extensions of the level above, best first. A score is the sum of
the log-probs from the root down. Ties go to the earlier parent, and then to the earlier column.
"""

from functools import partial

import numpy as np

from kdtr.plugin import Case, Field, Grade, Limit, Mutant, Op, OpSpec, Rng, keywords

SPEC = OpSpec(
    "beam_tree",
    inputs=(
        Field("top_log_probs", np.float32, "B D K"),
        Field("top_token_ids", np.int32, "B D K"),
        Field("root_token", np.int32, "B"),
        Field("width", np.int32),
    ),
    outputs=(
        Field("num_nodes", np.int32, "B"),
        Field("tokens", np.int32, "B N", length="num_nodes"),
        Field("parents", np.int32, "B N", length="num_nodes"),
    ),
    limits={"width": Limit(1, 64)},
    derived={"N": lambda sizes: 1 + sizes["D"] * sizes["width"]},
)


def beam_tree(top_log_probs, top_token_ids, root_token, width, parent_weight=1):
    batch, depth, _ = top_log_probs.shape
    num_nodes = np.zeros(batch, np.int32)
    tokens, parents = np.full((2, batch, 1 + depth * width), -1, np.int32)
    tokens[:, 0] = root_token
    for b in range(batch):
        beam, scores, count = np.array([0]), np.array([0.0]), 1
        for log_probs, ids in zip(top_log_probs[b], top_token_ids[b], strict=True):
            extended = parent_weight * scores[:, None] + log_probs
            best = np.argsort(-extended, axis=None, kind="stable")[:width]
            rows, columns = np.unravel_index(best, extended.shape)
            level = count + np.arange(len(best))
            tokens[b, level], parents[b, level] = ids[columns], beam[rows]
            beam, scores, count = level, extended[rows, columns], count + len(best)
        num_nodes[b] = count
    return {"num_nodes": num_nodes, "tokens": tokens, "parents": parents}


def draft(rng, batch=2, depth=5, columns=4, width=3, spread=256):
    """Log-probs are multiples of 1/64, so that float32 and float64 sums break the same ties."""
    shape = batch, depth, columns
    return {
        "top_log_probs": np.sort(rng.integers(0, spread, shape)) / -64,
        "top_token_ids": rng.permutation(batch * depth * columns).reshape(shape),
        "root_token": rng.integers(0, 100, batch),
        "width": width,
    }


def cases():
    return [
        Case("default", "A beam narrower than the table.", draft),
        Case("ties", "Hunts an unstable sort.", partial(draft, spread=2)),
        Case("wide", "Hunts levels that are not full.", partial(draft, columns=2, width=9)),
    ]


def strategies():
    from hypothesis import strategies as st  # slow to import, and only `kdtr stress` needs it

    sizes = {name: st.integers(1, 6) for name in ("batch", "depth", "columns", "width")}
    return {"tables": st.builds(draft, st.builds(Rng, st.integers(0)), **sizes)}


def mutants():
    def forget(golden):
        return beam_tree(**keywords(golden.inputs), parent_weight=0)

    return [Mutant("no-path-score", Grade.WRONG, "ranks by the last log-prob alone", forget)]


BEAM_TREE = Op(SPEC, beam_tree, cases, strategies, mutants)
