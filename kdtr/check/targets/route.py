"""The user's choice of target: a Python port, a command or a folder of outputs."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path

from kdtr.check.targets.base import Target
from kdtr.check.targets.process import ProcessTarget
from kdtr.check.targets.python import BUILTIN, python_target
from kdtr.check.targets.saved import SavedOutputs
from kdtr.errors import InputError

DEFAULT_TIMEOUT = 60.0


@dataclass(frozen=True)
class Route:
    flag: str  # as on the command line
    value: str

    @classmethod
    def choose(cls, impl: object, command: object, outputs: object) -> "Route":
        """The one that is not None, or else the built-in kernels."""
        given = {"--impl": impl, "--exec": command, "--outputs": outputs}
        routes = [cls(flag, str(value)) for flag, value in given.items() if value is not None]
        if len(routes) > 1:
            flags = " and ".join(route.flag for route in routes)
            raise InputError(f"{flags} each name a target: give only one")
        if routes and not routes[0].value.strip():
            raise InputError(f"{routes[0].flag} is empty")
        return routes[0] if routes else cls("--impl", BUILTIN)

    @property
    def pass_line(self) -> str:
        """The worst grade that passes by default."""
        return "exact" if self == Route("--impl", BUILTIN) else "optimal"

    def open(self, timeout: float) -> AbstractContextManager[Target | SavedOutputs]:
        if self.flag == "--outputs":
            return nullcontext(SavedOutputs(Path(self.value)))
        return self.start(timeout)

    def start(self, timeout: float) -> AbstractContextManager[Target]:
        """A running target, which unlike saved outputs can answer new inputs."""
        if self.flag == "--outputs":
            raise InputError("--outputs cannot answer new inputs: use --impl or --exec")
        if self.flag == "--exec":
            return ProcessTarget(["/bin/sh", "-c", self.value], timeout)
        return python_target(self.value, timeout)
