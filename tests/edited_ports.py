"""Ports that owe nothing to the mutants: the example port, with lines of its source replaced."""

from pathlib import Path

import numpy as np

from kdtr.fixtures.op import keywords

SOURCE = (Path(__file__).parents[1] / "examples" / "python" / "port.py").read_text()

PUSH_ORDER = [(".insert(at, ", ".append(")]
LAST_OF_EQUALS = [
    ("scores.index(max(scores))", "len(scores) - 1 - scores[::-1].index(max(scores))")
]
FLOAT32 = [("top_log_probs[b].tolist()", "[list(row) for row in top_log_probs[b]]")]
FROM_PARENT = [
    (
        "    for node in range(1, budget + 1):",
        "    sums = [0.0]\n    for node in range(1, budget + 1):",
    ),
    ("        yield best, score\n", "        yield best, score\n        sums.append(score)\n"),
    ("-math.inf if math.isinf(score) else score - row[best.rank]", "sums[best.parent]"),
]
# Unlike the example, it goes on from +inf, which float32 sums of huge entries can reach.
FLOAT32 += [("-math.inf if math.isinf(score)", "score if math.isinf(score)")]


def port(*edits):
    """A function from a golden to the edited port's outputs."""
    source, functions = SOURCE, {}
    for old, new in edits:
        assert old in source
        source = source.replace(old, new)
    exec(source, functions)

    def run(golden):
        inputs = {name: array.copy() for name, array in golden.inputs.items()}
        with np.errstate(all="ignore"):
            return functions[golden.op.name](**keywords(inputs))

    return run
