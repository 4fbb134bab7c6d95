"""The routes to an implementation. A target never judges and never sees expected outputs."""
