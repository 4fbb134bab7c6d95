"""Whether tensor-parallel ranks agree step for step."""

from array import array
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from kdtr.audit.findings import Finding, Stage
from kdtr.audit.trace import RequestId, Step

# In the order in which a step makes them. Log-probs may differ in their last bits, or be a shard's.
_KEYS = "prefix_len", "tokens", "parents", "positions", "target_predict", "committed"
_ABSENT = 0


class Ranks:
    """Keeps a hash of each key, because one rank's file may be read long after another's."""

    def __init__(self) -> None:
        self._hashes: dict[tuple[RequestId, int], dict[int, array[int]]] = defaultdict(dict)

    def add(self, step: Step) -> None:
        request = step.request
        hashes = self._hashes[request.id, request.run].setdefault(request.rank, array("q"))
        for key in _KEYS:
            value = getattr(step, key)
            value = tuple(value) if isinstance(value, list) else value
            hashes.append(_ABSENT if value is None else hash((value,)) or 1)

    @property
    def compared(self) -> bool:
        return any(0 in ranks and len(ranks) > 1 for ranks in self._hashes.values())

    @property
    def without_rank_0(self) -> int:
        return sum(0 not in ranks for ranks in self._hashes.values())

    def findings(self, cut_short: bool) -> Iterator[Finding]:
        for (request, _), ranks in self._hashes.items():
            for rank in sorted(ranks.keys() - {0}) if 0 in ranks else ():
                ours, theirs = (np.reshape(ranks[r], (-1, len(_KEYS))) for r in (0, rank))
                # A rank may log only the steps that verify a tree, and so leave out the prefill.
                our_first, their_first = (
                    int((h[:, 1] != _ABSENT).argmax()) for h in (ours, theirs)
                )
                skipped = our_first if theirs[0, 1] != _ABSENT and not their_first else 0
                count = min(len(ours) - skipped, len(theirs))
                left, right = ours[skipped:][:count], theirs[:count]
                differing = np.argwhere((left != right) & (left != _ABSENT) & (right != _ABSENT))
                if len(differing):
                    step, key = differing[0].tolist()
                    detail = f"rank {rank} and rank 0 differ in `{_KEYS[key]}`"
                    yield Finding(Stage.RANKS, request, skipped + step, None, detail)
                # While an engine runs, one rank may have written a step that another has not.
                elif abs(len(ours) - skipped - len(theirs)) > 1 and not cut_short:
                    detail = f"rank {rank} takes {skipped + len(theirs)} steps, rank 0 {len(ours)}"
                    yield Finding(Stage.RANKS, request, skipped + count, None, detail)
