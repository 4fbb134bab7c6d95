"""A target in a long-lived process, in any language, that speaks bundles on stdin and stdout.

hello    `protocol` (int32, 1) and, for each op, the text `ops/<op>`: the optional arguments
         that it takes, separated by spaces. Or the text `error`, if it cannot start.
request  `meta/op` and `in/<argument>`.
reply    `out/<output>`; or the text `error`; or the text `fault`, if it wrote out of bounds.
         An entry `intact` beside `error` says that the process needs no restart.

The end of its stdin tells the process to exit.
"""

from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np

from kdtr.check.targets.base import Fault, TargetError
from kdtr.check.targets.child import Child
from kdtr.container import Bundle, encode
from kdtr.fixtures.op import Arrays
from kdtr.fixtures.registry import known_ops

PROTOCOL = 1
_STARTUP_EXTRA_SECONDS = 10
_EXIT_SECONDS = 5


class ProcessTarget:
    """Starts `command` on entering a `with` block, and again if a call may have ruined it."""

    def __init__(
        self,
        command: Sequence[str],
        timeout: float,
        *,
        startup_extra: float = _STARTUP_EXTRA_SECONDS,
        builtin: bool = False,
    ) -> None:
        self.builtin = builtin
        self.ops: dict[str, list[str]] = {}
        self._command = command
        self._timeout = timeout
        self._startup = timeout + startup_extra
        self._child: Child | None = None
        self._log = ""

    def __enter__(self) -> Self:
        try:
            self._start()
        except TargetError as error:
            raise TargetError(f"{error}\n{self._log}".rstrip()) from None
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        try:
            if self._child is not None and failure is None:
                self._child.finish(_EXIT_SECONDS)
        finally:
            self._stop()

    def log(self) -> str:
        return self._log

    def call(self, op: str, inputs: Arrays) -> Mapping[str, object]:
        request = encode({"meta/op": op, **{f"in/{name}": inputs[name] for name in inputs}})
        if self._child is None:
            self._start()
        return _under("out/", self._exchange(request, self._timeout))

    def _start(self) -> None:
        try:
            self._child = Child(self._command)
            hello = self._exchange(b"", self._startup)
            self.ops = _parse_hello(hello)
        except (TargetError, Fault, OSError) as error:
            self._stop()
            raise TargetError(f"the target could not start: {error}") from None

    def _exchange(self, request: bytes, timeout: float) -> Bundle:
        child = self._child
        assert child is not None
        intact = False
        try:
            reply = child.exchange(request, timeout)
            intact = "intact" in reply and "fault" not in reply
            for entry, failure in (("error", TargetError), ("fault", Fault)):
                if entry in reply:
                    raise failure(str(reply[entry]))
            return reply
        except BaseException:
            # A CUDA error sticks to its context, and a stray write may have hit anything.
            if not intact:
                self._stop()
            raise
        finally:
            self._log = child.log()

    def _stop(self) -> None:
        if self._child is not None:
            self._child.close()
            self._child = None


def _parse_hello(hello: Bundle) -> dict[str, list[str]]:
    version = hello.get("protocol", "none")
    if not np.array_equal(version, PROTOCOL):
        raise TargetError(f"its hello gives protocol {version}, but should give {PROTOCOL}")
    ops = {}
    for op, arguments in _under("ops/", hello).items():
        if not isinstance(arguments, str):
            raise TargetError(f"its hello's entry ops/{op} is not text")
        ops[op] = arguments.split()
    if not ops.keys() & known_ops().keys():
        offered = ", ".join(ops) or "no op"
        raise TargetError(f"its hello offers {offered}, but the ops are {', '.join(known_ops())}")
    return ops


def _under(prefix: str, bundle: Bundle) -> Bundle:
    return {name.removeprefix(prefix): bundle[name] for name in bundle if name.startswith(prefix)}
