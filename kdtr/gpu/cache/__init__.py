"""Compaction of the paged KV cache."""
