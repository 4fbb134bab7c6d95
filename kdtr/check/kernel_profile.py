"""The checks of `--profile kernel`. Each is one more look at a case that has passed."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from kdtr.check.conform import conformed, judge_reply
from kdtr.check.runner import Attempt, Reply, attempt
from kdtr.check.targets.base import Target
from kdtr.check.targets.process import ProcessTarget
from kdtr.check.targets.saved import SavedOutputs
from kdtr.check.targets.views import layouts_of
from kdtr.fixtures.compare import only_in, real_slots
from kdtr.fixtures.op import Golden, Illegal
from kdtr.fixtures.verdict import Grade, Verdict


def demands(
    target: Target | SavedOutputs, passed: Attempt
) -> Iterator[tuple[str, Callable[[], Attempt]]]:
    """Each demand that this kind of target can be held to: its name, and how to try it."""
    golden, reply = passed.golden, passed.reply or {}
    if not target.builtin:  # whose padding is always judged
        judge = partial(judge_reply, padding=True)
        yield "defined padding values", partial(attempt, target, golden, lambda: reply, judge)
    if isinstance(target, ProcessTarget) and target.takes_views:
        for layout in layouts_of(golden.op.spec):
            call = partial(target.call, golden.op.name, golden.inputs, layout)
            yield layout, partial(attempt, target, golden, call)
    if not isinstance(target, SavedOutputs):
        for illegal in golden.op.illegal:
            spoiled = replace(golden, inputs=golden.inputs | illegal.spoil(golden.inputs))
            yield illegal.about, partial(attempt, target, spoiled, None, partial(_ranged, illegal))


def _ranged(illegal: Illegal, golden: Golden, reply: Reply, builtin: bool) -> tuple[Verdict, None]:
    """Any answer is right whose outputs are in range. The golden's own do not apply."""
    outputs, spec = conformed(golden, reply, builtin), golden.op.spec
    fields = {field.name: field for field in spec.outputs}
    for name, bounds in illegal.bounds(golden.inputs).items():
        if name in outputs:
            got, low, high = (
                spec.by_request(fields[name], each)
                for each in np.broadcast_arrays(outputs[name], *bounds)
            )
            real = real_slots(golden, fields[name], golden.inputs | outputs)
            if (outside := only_in(real, (got < low) | (got > high))).any():
                at = tuple(np.argwhere(outside)[0].tolist())
                detail = f"{name}{list(at)} is {got[at]}, but should be {low[at]} to {high[at]}"
                return Verdict(Grade.WRONG, detail, f"{name} is out of range"), None
    return Verdict(Grade.EXACT), None
