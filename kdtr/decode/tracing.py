"""Writes the trace that `kdtr audit` reads."""

from typing import Any

from torch import Tensor

from kdtr.audit.writer import TraceWriter, best_log_probs
from kdtr.decode.batch import Batch
from kdtr.results import Commit, Draft


def write_requests(writer: TraceWriter, batch: Batch, model: Any) -> None:
    penalty = model.generation_config.repetition_penalty
    for b, prompt in enumerate(batch.prompts):
        writer.write(
            request=b,
            prompt=prompt,
            dtype=str(model.dtype).removeprefix("torch."),
            **{name: values[b] for name, values in batch.sampling.items()},
            repetition_penalty=penalty,
            penalize_prompt=None if penalty is None else True,
        )


def write_step(
    writer: TraceWriter,
    draft: Draft[Tensor],
    commit: Commit[Tensor],
    logits: Tensor,
    unused: Tensor,
) -> None:
    """The `unused` nodes lie beyond the length limit, so their logits are not the model's."""
    logged = best_log_probs(logits)
    picks = commit.target_predict.masked_fill(unused, -1)
    logged["target_token_ids"].masked_fill_(unused[..., None], -1)
    for b, length in enumerate(commit.commit_len.tolist()):
        if not length:
            continue
        nodes = b, slice(int(draft.num_nodes[b]))
        has_table = draft.top_log_probs is not None  # a lattice's scores fit no [D, K] table
        writer.write(
            request=b,
            tokens=draft.tokens[nodes],
            parents=draft.parents[nodes],
            prefix_len=commit.prefix_len[b] - length,
            positions=draft.positions[nodes],
            top_token_ids=draft.top_token_ids[b] if has_table else None,
            top_log_probs=draft.top_log_probs[b] if has_table else None,
            **{key: rows[nodes] for key, rows in logged.items()},
            target_predict=picks[nodes],
            committed=commit.proposed[b, :length],
        )
