"""Formats one result for a terminal, an XML file or a test's failure."""

from kdtr.check.runner import Location, Need, Result
from kdtr.fixtures.verdict import Grade, percent

_ALONE = "it passes in a fresh process"
_NEEDS = {
    Need.UNUSUAL_INPUT: "unusual input ({})",
    Need.JUNK_IN_UNUSED_SLOTS: "unusual input ({}); it reads unused slots, and passes with "
    "ordinary values there",
    Need.PERHAPS_UNUSUAL_INPUT: "perhaps unusual input ({}); to be sure, answer the goldens of "
    "`kdtr gen --profile realistic`",
    Need.KERNEL_CHECK: "a check of --profile kernel ({})",
    Need.SAME_SHAPES_BEFORE: f"an earlier call with the same shapes; {_ALONE}",
    Need.CASE_BEFORE: f"an earlier call, such as the case before it in the replay; {_ALONE}",
    Need.CALLS_BEFORE: f"an earlier call or several, unless it is flaky; {_ALONE}",
}


def printable(text: str) -> str:
    """Spell out control characters, and indent later lines so that none looks like kdtr's own."""
    return "\n  ".join(
        "".join(char if char.isprintable() else ascii(char)[1:-1] for char in line.expandtabs())
        for line in text.split("\n")
    )


def describe_need(result: Result) -> str:
    return _NEEDS[result.need].format("; ".join(result.needed)) if result.need else ""


def describe_location(location: Location) -> list[str]:
    conditions = " and ".join(location.only_when)
    findings = {
        "seen only when": conditions and f"{conditions} ({location.counts})",
        "where": location.where,
        "values": location.how,
        "copied": "" if location.plain else location.copied,
    }
    return [f"{label}: {text}" for label, text in findings.items() if text]


def describe_result(result: Result) -> str:
    lines = [f"{result.grade} {result.id}: {result.detail}".removesuffix(": ")]
    findings = {"needs": describe_need(result), "also": result.also}
    lines += [f"{label}: {text}" for label, text in findings.items() if text]
    if result.borderline:
        lines.append("borderline: the fault is real, but other random draws may pass this case")
    if result.mass_lost:
        lines.append(f"mass lost: {percent(result.mass_lost)}")
    lines += [f"diagnosis: {each}" for each in result.diagnoses]
    lines += describe_location(result.location or Location())
    if result.replay:
        if result.grade in (Grade.OPTIMAL, Grade.VALID):
            remedy = f"Pass --require {result.grade} to accept it"
            remedy += ", and raise --max-mass-lost if you set it" * bool(result.mass_lost)
            for rule in result.rules:
                remedy += f". If the difference is by design, it passes under --rule {rule}"
            lines.append(f"fails: this run requires a better grade. {remedy}")
        # A golden's text ends with the bug that it hunts, which need not be this port's.
        if holds := result.about.partition("Hunts ")[0].strip():
            lines.append(f"the case holds: {holds}")
        lines += [f"printed: {line}" for line in result.log.splitlines()]
        lines += [f"show: {result.show}"] * bool(result.show)
        lines.append(f"replay: {result.replay}")
    if result.location and result.location.plain:
        lines.append(f"plain case: {result.location.plain}")
        lines += [f"  copied: {result.location.copied}"] * bool(result.location.copied)
        lines += [f"saved: {result.location.saved}"] * bool(result.location.saved)
    return "\n".join(lines)
