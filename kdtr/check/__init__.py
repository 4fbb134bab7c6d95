"""Runs a target on goldens or random inputs and reports what the op's judge says."""
