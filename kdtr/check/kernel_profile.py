"""The checks of `--profile kernel`. Each is one more look at a case that has passed."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from kdtr.check.runner import Attempt, attempt
from kdtr.check.targets.base import Target
from kdtr.check.targets.process import ProcessTarget
from kdtr.check.targets.views import layouts_of
from kdtr.fixtures.compare import only_in, unpadded_slots
from kdtr.fixtures.op import Arrays, Golden, Illegal
from kdtr.fixtures.verdict import Grade, Verdict


def demands(target: Target, passed: Attempt) -> Iterator[tuple[str, Callable[[], Attempt]]]:
    """Each demand that this kind of target can be held to: its name, and how to try it."""
    golden, op = passed.golden, passed.golden.op
    if not target.builtin:  # whose padding is always judged
        padded = replace(
            golden, op=replace(op, judge=lambda _, got, __: op.judge(golden, got, True))
        )
        yield "defined padding values", partial(attempt, target, padded, lambda: passed.reply or {})
    if isinstance(target, ProcessTarget):
        for layout in layouts_of(op.spec) if target.takes_views else ():
            yield layout, partial(attempt, target, golden, partial(target.call, golden, layout))
        for illegal in op.illegal:
            yield illegal.about, partial(_on_illegal_input, target, golden, illegal)


def _on_illegal_input(target: Target, golden: Golden, illegal: Illegal) -> Attempt:
    """Any answer is right whose outputs are in range, so there is none to show or diagnose."""
    op = replace(golden.op, judge=partial(_judge_range, illegal))
    spoiled = replace(golden, op=op, inputs=golden.inputs | illegal.spoil(golden.inputs))
    return replace(attempt(target, spoiled), outputs=None)


def _judge_range(illegal: Illegal, golden: Golden, outputs: Arrays, padding: bool) -> Verdict:
    spec = golden.op.spec
    fields = {field.name: field for field in spec.outputs}
    for name, bounds in illegal.bounds(golden.inputs).items():
        if name in outputs:
            got, low, high = (
                spec.by_request(fields[name], each)
                for each in np.broadcast_arrays(outputs[name], *bounds)
            )
            real = unpadded_slots(golden, fields[name], golden.inputs | outputs)
            if (outside := only_in(real, (got < low) | (got > high))).any():
                at = tuple(np.argwhere(outside)[0].tolist())
                detail = f"{name}{list(at)} is {got[at]}, but should be {low[at]} to {high[at]}"
                return Verdict(Grade.WRONG, detail, f"{name} is out of range")
    return Verdict(Grade.EXACT)
