"""Building a draft tree, and walking it."""
