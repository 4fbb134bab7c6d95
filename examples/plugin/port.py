"""A port of the plug-in's op: `kdtr check --op beam_tree --impl port.py`."""

import heapq


def beam_tree(top_log_probs, top_token_ids, root_token, width):
    trees = [
        one_tree(log_probs.tolist(), ids.tolist(), root, width)
        for log_probs, ids, root in zip(top_log_probs, top_token_ids, root_token, strict=True)
    ]
    return {
        "num_nodes": [len(tokens) for tokens, _ in trees],
        "tokens": [tokens for tokens, _ in trees],
        "parents": [parents for _, parents in trees],
    }


def one_tree(log_probs, ids, root, width):
    tokens, parents, beam = [root], [-1], {0: 0.0}
    for row, row_ids in zip(log_probs, ids, strict=True):
        options = [
            (cost - log_prob, node, column)
            for node, cost in beam.items()
            for column, log_prob in enumerate(row)
        ]
        beam = {}
        for cost, node, column in heapq.nsmallest(width, options):
            beam[len(tokens)] = cost
            tokens.append(row_ids[column])
            parents.append(node)
    return tokens, parents
