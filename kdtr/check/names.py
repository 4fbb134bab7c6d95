"""Names that kdtr does not know. Each may be a typo or come from a later kdtr."""

import re
from collections.abc import Collection, Iterable
from difflib import get_close_matches


def unknown_names(kind: str, given: Iterable[str], known: Collection[str]) -> tuple[str, ...]:
    """Such as `output visiblity (nearest: visibility)`, for each of `given` that is not known."""
    return tuple(f"{kind} {name} ({hint(name, known)})" for name in given if name not in known)


def hint(name: str, known: Collection[str]) -> str:
    if re.search(r"\w[,;|]", name):
        return "separate names with spaces"
    longer = [each for each in known if name in each]  # `temp` is short for `temperature`
    (nearest,) = get_close_matches(name, longer or known, n=1, cutoff=0) or ["none"]
    return f"nearest: {nearest}"
