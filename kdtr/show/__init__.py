"""Bundles for people to look at: as text, as a tree in the terminal, and as a picture."""
