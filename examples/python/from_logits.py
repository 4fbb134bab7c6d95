"""A builder that takes one request's logits, as the DDTree authors' does, and the glue for it.

Check it with `kdtr check --impl from_logits.py --profile realistic`.
"""

import heapq

import torch

from kdtr.porting import wrap_draft


def build_tree(draft_logits, budget):
    """From [D, V] logits to `(node_token_ids, node_depths, parents, child_maps, visibility)`."""
    logits = draft_logits.float()
    best = torch.topk(logits, min(budget, logits.shape[-1]))
    log_probs = (best.values - torch.logsumexp(logits, dim=-1, keepdim=True)).tolist()
    ids = best.indices.tolist()

    tokens, depths, parents, child_maps = [], [], [-1], [{}]
    heap = [(-log_probs[0][0], (0,), 0, 0.0)]  # a cost, ranks, the parent and its score
    while heap and len(tokens) < budget:
        cost, ranks, parent, parent_score = heapq.heappop(heap)
        node, depth, rank = len(parents), len(ranks), ranks[-1]
        tokens.append(ids[depth - 1][rank])
        depths.append(depth)
        parents.append(parent)
        child_maps.append({})
        child_maps[parent][tokens[-1]] = node
        if rank + 1 < len(ids[0]):
            score = parent_score + log_probs[depth - 1][rank + 1]
            heapq.heappush(heap, (-score, (*ranks[:-1], rank + 1), parent, parent_score))
        if depth < len(ids):
            heapq.heappush(heap, (cost - log_probs[depth][0], (*ranks, 0), node, -cost))

    visibility = torch.eye(len(parents), dtype=torch.bool)
    for node, parent in enumerate(parents[1:], start=1):
        visibility[node] |= visibility[parent]
    return tokens, depths, parents, child_maps, visibility


KDTR_ARRAYS = "torch-cpu"
draft_tree = wrap_draft(build_tree)
