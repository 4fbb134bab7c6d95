"""From an engine's trace to the first faulty stage. docs/audit.md describes both."""
