"""Writing a trace."""

import json
import os
from typing import Any

LOGGED_TOKENS = 4  # of each node's distribution


def best_log_probs(logits: Any) -> dict[str, Any]:
    """A step's keys for the target's log-probs, from a torch tensor of its logits."""
    values, ids = logits.float().log_softmax(-1).topk(min(LOGGED_TOKENS, logits.shape[-1]))
    return {"target_token_ids": ids, "target_log_probs": values}


class TraceWriter:
    """Writes each record as one line, at once, so that a crash loses none.

    Processes that share a file, such as an engine's ranks, open it with `append`.
    """

    def __init__(self, path: str | os.PathLike[str], *, append: bool = False) -> None:
        self._file = open(path, "ab" if append else "wb", buffering=0)  # noqa: SIM115

    def write(self, **record: Any) -> None:
        """Keys that are None are left out. Arrays and tensors become lists."""
        given = {key: value for key, value in record.items() if value is not None}
        line = json.dumps(given, separators=(",", ":"), default=lambda array: array.tolist())
        self._file.write(line.encode() + b"\n")

    def close(self) -> None:
        self._file.close()
