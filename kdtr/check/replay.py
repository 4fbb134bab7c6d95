"""The shell command that runs one case again, from the same working folder."""

import glob
import shlex
import shutil
import sys
from pathlib import Path

from kdtr.check.targets.route import DEFAULT_TIMEOUT, Route


def replay_command(
    case_id: str,
    folder: Path | None,
    seed: int | None,
    route: Route,
    require: str | None,
    timeout: float,
) -> str:
    words = [*_program(), "check"]
    if folder is not None:
        words.append(f"./{folder}" if str(folder).startswith("-") else str(folder))
    words += ["--case", glob.escape(case_id), route.flag, route.value]
    if seed:
        words += ["--seed", str(seed)]
    if require:
        words += ["--require", require]
    if timeout != DEFAULT_TIMEOUT:
        words += ["--timeout", str(timeout)]
    return shlex.join(words)


def _program() -> list[str]:
    """How to start this same kdtr again."""
    if Path(sys.argv[0]).name != "kdtr":
        return [sys.executable, "-m", "kdtr"]
    return ["kdtr" if shutil.which("kdtr") == sys.argv[0] else sys.argv[0]]
