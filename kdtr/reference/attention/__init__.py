"""Tree-verify attention over a paged KV cache."""
