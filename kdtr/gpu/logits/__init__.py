"""The two ops that read whole rows of logits: `draft_topk` and `target_pick`."""
