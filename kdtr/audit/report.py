"""An audit: each record goes to the checks that its keys allow, and the findings are ordered."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from kdtr import __version__
from kdtr.audit import steps, tree
from kdtr.audit.acceptance import DEPTHS, Acceptance
from kdtr.audit.findings import Fault, Finding, Stage, Unchecked
from kdtr.audit.ranks import Ranks
from kdtr.audit.trace import Request, RequestId, Step, Table, Trace

_REPLAY = "--model or --server"
_TOKENS, _POSITIONS, _PICKS = "`tokens`", "`positions`", "`target_predict`"
_LOGITS = "`target_log_probs` or a greedy `target_predict`"
_TABLE = "`top_token_ids` and `top_log_probs`"
_MORE = "a longer trace, or a run in float32: too many rows are off to clear this stage"
_NEEDS = {
    Stage.POSITIONS: [_TOKENS, _POSITIONS],
    Stage.DRAFT: ["--drafter", _TABLE],
    Stage.TREE: [_TOKENS, f"{_TABLE} that hold every node's token"],
    Stage.VERIFY: [_REPLAY, _TOKENS, _LOGITS],
    Stage.PICK: [f"{_REPLAY}, if sampled", "`target_predict` and `target_log_probs`"],
    Stage.WALK: [_TOKENS, _PICKS],
    Stage.COMMIT: [_REPLAY, _TOKENS, _LOGITS],
    Stage.RANKS: ["records of a second `rank`, if the engine has several"],
    Stage.OUTPUT: [_REPLAY],
}


@dataclass(slots=True)
class _Track:
    """What the checks remember of a request."""

    last_tokens: list[int]
    prompt: frozenset[int]  # if a penalty counts it
    output: Counter[int] = field(default_factory=Counter)  # if there is a penalty
    last_committed: list[int] = field(default_factory=list)
    has_output: bool = False
    faulty: set[Stage] = field(default_factory=set)
    # Findings that hold only if the text grows beyond a length, since a last step may be cut short.
    pending: list[tuple[int, Stage, Step, Fault]] = field(default_factory=list)


def _needs_met(step: Step) -> list[str]:
    met = {
        _TOKENS: step.tokens,
        _POSITIONS: step.positions,
        _PICKS: step.target_predict,
        _TABLE: step.top_log_probs is not None,
        _LOGITS: step.target_log_probs is not None or (step.request.greedy and step.target_predict),
    }
    return [need for need, is_met in met.items() if is_met]


class Audit:
    def __init__(self, *, chain_first: bool = False) -> None:
        self.acceptance = Acceptance()
        self.checked: set[Stage] = set()
        self.in_doubt: set[Stage] = set()  # which a replay could neither clear nor blame
        self.notes: list[str] = []
        self.error = "the audit did not finish"
        self.requests = self.steps = 0
        self.unknown_keys: list[str] = []
        self.pictures: dict[Finding, tuple[Step, set[int]]] = {}  # a step and its wrong nodes
        self._earliest: dict[Stage, Finding] = {}
        self._chain_first, self._ranks = chain_first, Ranks()
        self._tracks: dict[Request, _Track] = {}
        self._found: list[Finding] = []
        self._first_table: Step | None = None
        self._out_of_step: list[Finding] = []
        self._given: set[str] = set()  # the entries of `_NEEDS` that some step meets

    def read(
        self, trace: Trace, records: Iterable[Request | Step], tick: Callable[[], None]
    ) -> None:
        """`records` are those of `trace`."""
        for record in records:
            if isinstance(record, Step):
                self._ranks.add(record)
                if record.request.rank == 0:
                    self._step(record, self._tracks[record.request])
                    tick()
            elif record.rank == 0:
                counted = record.prompt if record.penalized and record.penalize_prompt else ()
                self._tracks[record] = _Track(record.prompt[-2:], frozenset(counted))
                self.requests += 1
        self.acceptance.finish()
        if self._first_table and (detail := self.acceptance.out_of_step()):
            step = self._first_table
            self._out_of_step = [Finding(Stage.DRAFT, step.request.id, step.index, None, detail)]
        self.add(self._ranks.findings(bool(trace.cut_short)), [Stage.RANKS] * self._ranks.compared)
        self.unknown_keys = sorted(trace.unknown_keys)
        self.notes += [f"the last line of {path} is cut short" for path in sorted(trace.cut_short)]
        self.notes += filter(None, [self.acceptance.broken_promise()])
        if count := sum(not track.has_output for track in self._tracks.values()):
            self.notes.append(f"requests with no `committed` token were not judged: {count}")
        if count := self._ranks.without_rank_0:
            self.notes.append(f"requests without records of rank 0 were not judged: {count}")

    def add(self, findings: Iterable[Finding], checked: Iterable[Stage]) -> None:
        self._found += findings
        self.checked.update(checked)

    def _step(self, step: Step, track: _Track) -> None:
        def note(stage: Stage, fault: Fault | None) -> None:
            if fault:
                # An engine that overlaps its steps may verify one more tree after the last token.
                until = max(fault.sound_until, 0 if step.committed else step.start)
                track.pending.append((until, stage, step, fault))

        self.steps += 1
        self._given.update(_needs_met(step))
        depths, table = step.depths, tree.sorted_table(step)
        if table and (fault := tree.table_fault(table)):
            note(Stage.DRAFT, fault)
            table = None
        if table:
            self._first_table = self._first_table or step
        if step.tokens and step.parents:
            if step.positions:
                self.checked.add(Stage.POSITIONS)
            note(Stage.POSITIONS, steps.positions_fault(step, depths, track.last_tokens[-1]))
            if not depths:
                note(Stage.TREE, tree.malformed(step.parents))
            elif table and Stage.TREE not in track.faulty:
                note(Stage.TREE, self._tree_fault(step, depths, table))
        if depths or (not step.tokens and len(step.committed) == 1):
            path, fault = steps.walk(step)
            note(Stage.WALK, fault)
            if step.tokens and step.target_predict:
                self.checked.add(Stage.WALK)
            if step.target_log_probs is not None and Stage.PICK not in track.faulty:
                note(*self._logits_fault(step, path, track))

        self.acceptance.add(step, table, track.last_tokens, track.last_committed)
        track.has_output |= bool(step.committed)
        track.last_committed = step.committed[:DEPTHS]
        track.last_tokens = (track.last_tokens + step.committed)[-2:]
        if step.request.penalized:
            track.output.update(step.committed)
        length = step.start + len(step.committed)
        for until, stage, faulty, fault in track.pending:
            if until < length and stage not in track.faulty:
                track.faulty.add(stage)
                self._keep(stage, faulty, fault)
        track.pending = [each for each in track.pending if each[0] >= length]

    def _keep(self, stage: Stage, step: Step, fault: Fault) -> None:
        finding = Finding(stage, step.request.id, step.index, fault.node, fault.detail)
        self._found.append(finding)
        earliest = self._earliest.setdefault(stage, finding)
        if earliest is finding or finding.step < earliest.step:
            self.pictures.pop(earliest, None)
            self._earliest[stage] = finding
            self.pictures[finding] = step, {*fault.others, fault.node or 0}

    def _tree_fault(self, step: Step, depths: list[int], table: Table) -> Fault | None:
        if step.is_chain and not step.request.greedy:
            return None  # its tokens may have been drawn from the table
        if not isinstance(paths := tree.rank_paths(step, depths, table), list):
            return paths
        self.checked.add(Stage.TREE)
        return tree.optimality_fault(step, paths, table, self._chain_first or step.is_chain)

    def _logits_fault(
        self, step: Step, path: list[int], track: _Track
    ) -> tuple[Stage, Fault | None]:
        assert step.target_log_probs is not None
        if (unusable := np.isnan(step.target_log_probs)).any():
            return Stage.VERIFY, Fault(int(unusable.any(1).argmax()), "a log-prob is NaN")
        # A committed token is a pick too, where none is logged.
        picks = dict(zip(path, step.committed, strict=False))
        picks |= {node: pick for node, pick in enumerate(step.target_predict or ()) if pick >= 0}
        if not picks or not steps.decides_picks(step.request):
            return Stage.PICK, None
        if step.request.greedy:
            self.checked.add(Stage.PICK)
        nodes = sorted(picks)
        return Stage.PICK, steps.pick_fault(
            step, nodes, [picks[node] for node in nodes], track.output, track.prompt
        )

    @property
    def findings(self) -> list[tuple[Finding, int]]:
        """The cause first. Each stage has its first finding, and how many requests have one.

        A fault's effects follow it: in a later step, or in a later stage of the same one. A test
        of a whole text says nothing of when its fault began, and comes last.
        """
        order = list(Stage)
        found = sorted(
            self._found, key=lambda f: (f.stage is Stage.OUTPUT, f.step, order.index(f.stage))
        )
        first: dict[Stage, Finding] = {}
        requests: dict[Stage, set[RequestId]] = {}
        for finding in found + self._out_of_step:
            first.setdefault(finding.stage, finding)
            requests.setdefault(finding.stage, set()).add(finding.request)
        return [(finding, len(requests[stage])) for stage, finding in first.items()]

    @property
    def unchecked(self) -> list[Unchecked]:
        judged = self.checked | {finding.stage for finding, _ in self.findings}
        return [Unchecked(stage, self._lacking(stage)) for stage in _NEEDS if stage not in judged]

    def _lacking(self, stage: Stage) -> str:
        if stage in self.in_doubt:
            return _MORE
        replayed = Stage.OUTPUT in self.checked | self.in_doubt  # only a replay judges it
        needs = [each for each in _NEEDS[stage] if not (replayed and each.startswith(_REPLAY))]
        # Keys that all occur may still never meet in one step.
        return "; ".join([each for each in needs if each not in self._given] or needs)

    @property
    def passed(self) -> bool:
        return not self.error and not self.findings and bool(self.checked or _TOKENS in self._given)

    def to_json(self) -> dict[str, Any]:
        return {
            "version": __version__,
            "passed": self.passed,
            "error": self.error or None,
            "requests": self.requests,
            "steps": self.steps,
            "tokens_per_step": self.acceptance.tokens_per_step,
            "findings": [
                asdict(finding) | {"stage": finding.stage.value, "requests": count}
                for finding, count in self.findings
            ],
            "unchecked": [each.stage.value for each in self.unchecked],
            "needs": {each.stage.value: each.needs for each in self.unchecked},
            "unknown_keys": self.unknown_keys,
            "notes": self.notes,
            "acceptance": self.acceptance.summary(),
        }
