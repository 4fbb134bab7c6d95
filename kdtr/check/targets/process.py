"""A target in a long-lived process, in any language, that speaks bundles on stdin and stdout.

hello    `protocol` (int32, 1) and, for each op, the text `ops/<op>`: the optional arguments
         that it takes, separated by spaces. Or the text `error`, if it cannot start.
request  `meta/op` and `in/<argument>`. kdtr's own child may also get a `meta/layout`.
reply    `out/<output>`; or the text `error`; or the text `fault`, if it wrote out of bounds;
         or the text `unsupported`, to skip the case.
         An entry `intact` beside `error` says that the process needs no restart.

The end of its stdin tells the process to exit.
"""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import numpy as np

from kdtr.check.targets.base import Fault, Reply, TargetError, Unsupported, raise_failure
from kdtr.check.targets.child import Child
from kdtr.container import Bundle, Bytes, encode_parts
from kdtr.fixtures.op import Golden
from kdtr.fixtures.registry import known_ops, plugin_folders
from kdtr.spec import Role

PROTOCOL = 1
BUILTIN = "gpu"
_STARTUP_EXTRA_SECONDS = 10
_EXIT_SECONDS = 5
# Importing a framework and making a CUDA context take far longer than a case does.
_IMPORT_SECONDS = 120

# The child must import this same kdtr, installed or not, but not leave its folder on sys.path.
_BOOTSTRAP = (
    "import sys; sys.path.insert(0, sys.argv.pop(1)); import kdtr; del sys.path[0]; "
    "from kdtr.check.serve import main; main(sys.argv.pop(1), sys.argv.pop(1).splitlines())"
)


class ProcessTarget:
    """Starts `command` on entering a `with` block, and again if a call may have ruined it."""

    def __init__(
        self,
        command: Sequence[str],
        timeout: float,
        *,
        startup_extra: float = _STARTUP_EXTRA_SECONDS,
        builtin: bool = False,
        takes_views: bool = False,
    ) -> None:
        self.builtin = builtin
        self.takes_views = takes_views  # a bundle's arrays are dense, so the child must make them
        self.ops: dict[str, list[str]] = {}
        self._command = command
        self._timeout = timeout
        self._startup = timeout + startup_extra
        self._child: Child | None = None
        self.log = ""

    def __enter__(self) -> Self:
        try:
            self._start()
        except TargetError as error:
            raise TargetError(f"{error}\n{self.log}".rstrip()) from None
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        try:
            if self._child is not None and failure is None:
                self._child.finish(_EXIT_SECONDS)
        finally:
            self.stop()

    @property
    def is_running(self) -> bool:
        return self._child is not None

    def call(self, golden: Golden, layout: str = "", timeout: float = float("inf")) -> Reply:
        meta = {"meta/op": golden.op.name} | ({"meta/layout": layout} if layout else {})
        # A command gets no option that is built into it. Our own child needs it for the shapes.
        unnamed = {*golden.op.pins}.difference(self.ops.get(golden.op.name, ()))
        built_in = () if self.takes_views else unnamed.intersection(golden.op.spec.options)
        given = {f"in/{n}": each for n, each in golden.inputs.items() if n not in built_in}
        request = encode_parts({**meta, **given})
        if self._child is None:
            self._start()
        timeout = min(timeout, self._timeout)
        return under("out/", self._exchange(request, timeout, _largest_reply(golden)))

    def _start(self) -> None:
        try:
            self._child = Child(self._command)
            hello = self._exchange([], self._startup, 0)
            self.ops = _parse_hello(hello)
        except (TargetError, Fault, Unsupported, OSError) as error:
            self.stop()
            raise TargetError(f"the port could not start: {error}") from None

    def _exchange(self, request: list[Bytes], timeout: float, room: int) -> Bundle:
        child = self._child
        assert child is not None
        intact = False
        try:
            reply = child.exchange(request, timeout, room)
            intact = "fault" not in reply and ("intact" in reply or "error" not in reply)
            raise_failure(reply)
            return reply
        except BaseException:
            # A CUDA error sticks to its context, and a stray write may have hit anything.
            if not intact:
                self.stop()
            raise
        finally:
            self.log = child.log()

    def stop(self) -> None:
        """The next call gets a fresh process."""
        if self._child is not None:
            self._child.close()
            self._child = None


def python_target(impl: str, timeout: float) -> ProcessTarget:
    """For `--impl`: a child that serves a Python file, a module or the built-in kernels."""
    home = str(Path(__file__).parents[3])
    # -P: files in the working folder must not shadow kdtr's own imports.
    # -u and faulthandler: a crash leaves its last prints and its Python stack in the log.
    command = [sys.executable, "-P", "-u", "-X", "faulthandler", "-c", _BOOTSTRAP, home, impl]
    command.append("\n".join(plugin_folders()))
    return ProcessTarget(
        command, timeout, startup_extra=_IMPORT_SECONDS, builtin=impl == BUILTIN, takes_views=True
    )


def _largest_reply(golden: Golden) -> int:
    """The bytes of every output in a 64-bit type, with masks unpacked, and of the inputs."""
    fields, outputs = golden.op.outputs, golden.outputs
    counts = (outputs[f.name].size * (32 if f.role is Role.MASK else 1) for f in fields)
    return 8 * sum(counts) + sum(array.nbytes for array in golden.inputs.values())


def _parse_hello(hello: Bundle) -> dict[str, list[str]]:
    version = hello.get("protocol", "none")
    if not np.array_equal(version, PROTOCOL):
        raise TargetError(f"its hello gives protocol {version}, but should give {PROTOCOL}")
    ops = {}
    for op, arguments in under("ops/", hello).items():
        if not isinstance(arguments, str):
            raise TargetError(f"its hello's entry ops/{op} is not text")
        ops[op] = arguments.split()
    if not ops.keys() & known_ops().keys():
        offered = ", ".join(ops) or "no op"
        raise TargetError(f"its hello offers {offered}, but the ops are {', '.join(known_ops())}")
    return ops


def under(prefix: str, bundle: Bundle) -> Bundle:
    return {name.removeprefix(prefix): bundle[name] for name in bundle if name.startswith(prefix)}
