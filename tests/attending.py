"""Attention inputs on which roundings conspire, and ways to judge a model of a kernel."""

import numpy as np

from kdtr.fixtures.attention.inputs import fills
from kdtr.fixtures.op import keywords


def normal(rng, operands):
    """What a user would make: normal values, and scores with a deviation of 1."""
    generator = np.random.default_rng(0)
    for array in operands.values, operands.keys, operands.q:
        array[...] = generator.standard_normal(array.shape, np.float32)
    operands.q[...] /= np.sqrt(3)


def positive(rng, operands):
    operands.values[...] += 3


def two_tokens(rng, operands):
    """Every weight and every partial output rounds as many others do."""
    for array in operands.keys, operands.values:
        array[0::2], array[1::2] = array[0], array[1]


def opposite_halves(rng, operands):
    """The partial outputs are large, and cancel."""
    operands.q[...] /= 64
    operands.values[...] = operands.values[0]
    operands.values[len(operands.values) // 2 :] *= -1


def two_scores(rng, operands):
    operands.q[...] = 0
    operands.values[...] += 1
    operands.values[::2, :, ::2] = 0
    operands.add_to_scores(np.arange(len(operands.keys))[:, None] % 2, 0.37)


def flat(rng, operands):
    operands.q[...] /= 1024


def sink_and_tail(rng, operands):
    """One key holds most of the mass, and the others share a few percent."""
    operands.q[...] /= 8
    per_key = np.arange(len(operands.keys))[:, None] == 0
    operands.add_to_scores(per_key, np.log(len(per_key) / 0.025))


FILLS = normal, positive, two_tokens, opposite_halves, two_scores, flat, sink_and_tail, fills.peaked


def answer(golden, kernel):
    return kernel(**keywords(golden.inputs))


def verdict(golden, **outputs):
    return golden.op.judge(golden, outputs, False)
