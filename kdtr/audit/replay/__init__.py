"""Replays a trace through the target model, and judges its logits, picks and tokens."""

from collections.abc import Callable, Sequence
from importlib.util import find_spec

from kdtr.audit.findings import Stage
from kdtr.audit.replay.rows import Row, batches, measure
from kdtr.audit.replay.server import Server
from kdtr.audit.replay.target import Target
from kdtr.audit.replay.verdict import Replayed, judge_rows
from kdtr.audit.trace import History
from kdtr.errors import InputError


def replay(
    requests: Sequence[History],
    *,
    model: str | None = None,
    server: str | None = None,
    drafter: str | None = None,
    progress: Callable[[int, int], object] | None = None,
) -> Replayed:
    """`progress` is told how many steps are done, and how many there are."""
    if (model is None) == (server is None):
        raise InputError("a replay needs one of --model and --server")
    if drafter is not None and model is None:
        raise InputError("--drafter needs --model, whose hidden states it reads")
    longest = max((each.text for each in requests), key=len, default=[0])
    target: Target
    drafting = None
    if model is None:
        target = Server(str(server), longest)
    else:
        needed = ("torch", "transformers", *(["dflash"] if drafter else []))
        if missing := [name for name in needed if not find_spec(name)]:
            raise InputError(f"a replay with these flags needs `pip install {' '.join(missing)}`")
        from kdtr.audit.replay import local

        target = loaded = local.LocalModel(model, longest)
        for each in requests:
            each.request.linear_dtype = each.request.linear_dtype or loaded.linear_dtype
        if drafter is not None:
            from kdtr.audit.replay.drafter import Drafter

            drafting = Drafter(drafter, loaded)

    rows: list[Row] = []
    done, total = 0, sum(len(each.steps) for each in requests)
    for history in requests:
        for batch in batches(history, target):
            measure(batch, target)
            rows += batch
            if progress:
                progress(done + batch[-1].step.index + 1, total)
        done += len(history.steps)
    result = judge_rows(rows, target)
    if drafting and any(map(drafting.steps, requests)):
        result.checked.add(Stage.DRAFT)
        # The drafter reads the target's hidden states, so an earlier fault there spoils its table.
        spoilt = [f.step for f in result.findings if f.stage in (Stage.VERIFY, Stage.COMMIT)]
        if (found := drafting.judge(requests)) and found.step <= min(spoilt, default=found.step):
            result.findings.append(found)
    return result
