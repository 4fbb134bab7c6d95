"""Verifying a sampled step."""
