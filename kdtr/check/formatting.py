"""Formats one result for a terminal, an XML file or a test's failure."""

from collections.abc import Iterable

from kdtr.check.runner import Result
from kdtr.fixtures.verdict import Grade, percent


def printable(text: str) -> str:
    """Spell out control characters, and indent later lines so that none looks like kdtr's own."""
    return "\n  ".join(
        "".join(char if char.isprintable() else ascii(char)[1:-1] for char in line.expandtabs())
        for line in text.split("\n")
    )


def _how_to_accept(result: Result) -> str:
    text = f"fails: this run asks for better. Pass --require {result.grade} to accept it"
    return text + ", and no --max-mass-lost below its loss" * bool(result.mass_lost)


def describe_result(result: Result, diagnoses: Iterable[str] | None = None) -> str:
    """`diagnoses` replace the result's own, where other cases have narrowed them down."""
    lines = [f"{result.grade} {result.id}: {result.detail}".removesuffix(": ")]
    findings = {"needs": result.needs, "also": result.also}
    lines += [f"{label}: {text}" for label, text in findings.items() if text]
    if result.borderline:
        lines.append("borderline: the fault is real, but other random draws may pass this case")
    if result.mass_lost:
        lines.append(f"mass lost: {percent(result.mass_lost)}")
    lines += [
        f"diagnosis: {each}" for each in (result.diagnoses if diagnoses is None else diagnoses)
    ]
    if result.replay:
        if result.grade in (Grade.OPTIMAL, Grade.VALID):
            lines.append(_how_to_accept(result))
        # The bug that a case was written to hunt says nothing of why this port fails it.
        if holds := result.about.partition("Hunts ")[0].strip():
            lines.append(f"the case holds: {holds}")
        lines += [f"printed: {line}" for line in result.log.splitlines()]
        lines += [f"show: {result.show}"] * bool(result.show)
        lines.append(f"replay: {result.replay}")
    return "\n".join(lines)
