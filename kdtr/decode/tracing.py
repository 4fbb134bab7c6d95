"""Writes the trace that `kdtr audit` reads."""

from typing import Any

from torch import Tensor

from kdtr.audit.writer import TraceWriter
from kdtr.decode.batch import Batch
from kdtr.results import Commit, Draft

LOGGED = 4  # log-probs of each node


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
    log_probs, ids = logits.float().log_softmax(-1).topk(min(LOGGED, logits.shape[-1]))
    picks = commit.target_predict.masked_fill(unused, -1)
    ids = ids.masked_fill(unused[..., None], -1)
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
            target_token_ids=ids[nodes],
            target_log_probs=log_probs[nodes],
            target_predict=picks[nodes],
            committed=commit.proposed[b, :length],
        )
