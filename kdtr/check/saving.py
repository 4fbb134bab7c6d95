"""Checks a case, and leaves what it takes to look at it again: commands, and saved answers."""

from dataclasses import replace
from pathlib import Path

from kdtr import formats
from kdtr.check.examiner import Examiner, Outcome
from kdtr.check.runner import Reply, Result
from kdtr.check.settings import as_argument, command_line
from kdtr.check.targets.route import Route
from kdtr.errors import InputError
from kdtr.fixtures.bundles import SUFFIX, Source, to_bundle

_FAILURES = "failures"
_ANSWERS = ".safetensors"  # a .kdtr file among the failed goldens would be taken for one


def checked(
    examiner: Examiner, source: Source, home: Path | None, seed: int | None, folder: Path | None
) -> Result | None:
    """The result of a case from `home` or `seed`, if the profile has it. Answers go to `folder`."""
    result, outcome = examiner.check(source) or (None, None)
    if result is None or outcome is None:
        return result
    failed = examiner.fails(result)
    show = _save(folder, outcome, failed) if folder else ""
    return replace(result, show=show, replay=examiner.settings.replay(result, home, seed) * failed)


def refuse_as_destination(folder: Path, route: Route) -> None:
    """Only an earlier run's answers may be replaced."""
    if route.flag == "--outputs" and Path(route.value).resolve() == folder.resolve():
        raise InputError("--save-outputs would replace the --outputs; use another folder")
    for path in folder.glob(f"*/*{SUFFIX}"):
        if not all(name.startswith("out/") for name in formats.read_only(path, (), "")):
            raise InputError(f"--save-outputs: {path} holds more than outputs; use another folder")


def _save(folder: Path, outcome: Outcome, failed: bool) -> str:
    """Returns the `show` command for a failure that has an answer to show."""
    first, reported = outcome.first, outcome.reported
    answer = folder / f"{first.golden.id}{SUFFIX}"
    answer.unlink(missing_ok=True)  # an earlier run's answer must not stand in for a crash
    if first.reply is not None:
        _write_reply(answer, first.reply)
    if not failed or reported.reply is None or reported.outputs is None:
        return ""
    golden = folder / _FAILURES / f"{first.golden.id}{SUFFIX}"
    golden.parent.mkdir(parents=True, exist_ok=True)
    formats.write(golden, to_bundle(reported.golden))
    if reported.reply is not first.reply:
        _write_reply(answer := golden.with_suffix(_ANSWERS), reported.reply)
    return command_line("show", as_argument(golden), "--actual", as_argument(answer))


def _write_reply(path: Path, reply: Reply) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    formats.write(path, {f"out/{name}": value for name, value in reply.items()})
