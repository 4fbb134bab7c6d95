"""Ops whose axes are unlike the built-in ones. This file is a plug-in, and a right port of each."""

import numpy as np

from kdtr.plugin import (
    Case,
    Field,
    Grade,
    Mutant,
    Op,
    OpSpec,
    Role,
    keywords,
    mask_words,
    pack_mask,
)

STEP = 1  # the tests' wrong port sets this to 2


def float_bnw(visibility, num_nodes, step=None):
    return {"weights": visibility * np.float32(step or STEP)}


def batch_second(x, num_nodes, negate=False, step=None):
    return {"y": (x + np.float32(step or STEP)) * (-1 if negate else 1)}


def batch_last(x, num_nodes, step=None):
    return {"y": x.T + np.int32(step or STEP), "odd": x % 2 == 1}


def in_place(state, x, step=None):
    state[:, : x.shape[1]] += x * (step or STEP)
    return {"state": state}


def no_batch(x, count, step=None):
    return {"y": x + np.int32(step or STEP), "total": np.int32(count * (step or STEP))}


def other_batch(x, seen, num_nodes, step=None):
    parents = np.maximum(np.arange(x.shape[1], dtype=np.int32) - (step or STEP), -1)
    chain = np.tri(x.shape[1], dtype=bool)
    return {
        "parents": np.tile(parents, (len(x), 1)),
        "mask": seen | pack_mask(chain),
        "total": x.sum(axis=(0, 1), dtype=np.int32) * (step or STEP),
    }


def op(function, inputs, outputs, sizes, tolerances=lambda *_: {}, **more):
    def make(rng):
        """Only 0 and 1, so that a square array could be taken for a dense mask."""
        given = {
            f.name: rng.integers(0, 2, tuple(sizes[a] for a in f.axes.split())) for f in inputs
        }
        fixed = {"num_nodes": np.array([3, 2]), "count": 3, "negate": True}
        return {f.name: np.asarray(fixed.get(f.name, given[f.name]), f.dtype) for f in inputs}

    def mutate(golden):
        return function(**keywords({n: a.copy() for n, a in golden.inputs.items()}), step=2)

    return Op(
        OpSpec(function.__name__, inputs, outputs, **more),
        function,
        lambda: [Case("default", "", make)],
        mutants=lambda: [Mutant("double", Grade.WRONG, "steps by two", mutate)],
        tolerances=tolerances,
    )


NUM_NODES = Field("num_nodes", np.int32, "B")
STATE = Field("state", np.float32, "layers slots ...", Role.BYTES)
FLOAT_BNW = op(
    float_bnw,
    [Field("visibility", np.float32, "B N W"), NUM_NODES],
    [Field("weights", np.float32, "B N W", length="num_nodes")],
    {"B": 2, "N": 4, "W": 4},
)
BATCH_SECOND = op(
    batch_second,
    [
        Field("x", np.float32, "layers B N C"),
        NUM_NODES,
        Field("negate", np.bool_, optional=True, default=False),
    ],
    [Field("y", np.float32, "layers B N C", Role.APPROXIMATE, length="num_nodes")],
    {"layers": 5, "B": 2, "N": 4, "C": 3},
    lambda inputs, outputs: {"y": 0.01},
)
BATCH_LAST = op(
    batch_last,
    [Field("x", np.int32, "B S N"), NUM_NODES],
    [
        Field("y", np.int32, "N S B", length="num_nodes"),
        Field("odd", np.bool_, "B S N", length="num_nodes", slot_axis="N"),
    ],
    {"B": 2, "N": 4, "S": 5},
)
IN_PLACE = op(
    in_place,
    [STATE, Field("x", np.float32, "layers B C")],
    [STATE.alike("state", STATE.axes)],
    {"layers": 3, "slots": 5, "...": 4, "B": 2, "C": 4},
)
NO_BATCH = op(
    no_batch,
    [Field("x", np.int32, "N B"), Field("count", np.int32)],
    [Field("y", np.int32, "N B", length="count"), Field("total", np.int32)],
    {"N": 4, "B": 2},
    batch="",
)
OTHER_BATCH = op(
    other_batch,
    [
        Field("x", np.int32, "R n B"),
        Field("seen", np.uint32, "R n words", Role.MASK),
        Field("num_nodes", np.int32, "R"),
    ],
    [
        Field("parents", np.int32, "R n", length="num_nodes"),
        Field("mask", np.uint32, "R n words", Role.MASK, length="num_nodes"),
        Field("total", np.int32, "B"),
    ],
    {"R": 2, "n": 4, "B": 3, "words": 1},
    derived={"words": lambda sizes: mask_words(sizes["n"])},
    batch="R",
)
