"""A target in a long-lived process, in any language, that speaks bundles on stdin and stdout.

hello    `protocol` (int32, 1) and, for each op, the text `ops/<op>`: the optional arguments
         that it takes, separated by spaces. Or the text `error`, if it cannot start.
request  `meta/op` and `in/<argument>`. kdtr's own child may also get a `meta/layout`.
reply    `out/<output>`; or the text `error`; or the text `fault`, if it wrote out of bounds;
         or the text `unsupported`, to skip the case.
         An entry `intact` beside `error` says that the process needs no restart.

The end of its stdin tells the process to exit.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Self

import numpy as np

from kdtr.check.targets.base import Fault, TargetError, Unsupported
from kdtr.check.targets.child import Child
from kdtr.container import Bundle, Bytes, encode_parts
from kdtr.fixtures.op import Arrays
from kdtr.fixtures.registry import known_ops
from kdtr.spec import Role

PROTOCOL = 1
_STARTUP_EXTRA_SECONDS = 10
_EXIT_SECONDS = 5
_LONGEST_REASON = 1 << 14  # in characters; a report keeps one for every case
_FAILURES = {"error": TargetError, "fault": Fault, "unsupported": Unsupported}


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
            self.stop()

    def log(self) -> str:
        return self._log

    @property
    def is_running(self) -> bool:
        return self._child is not None

    def call(self, op: str, inputs: Arrays, layout: str = "") -> Mapping[str, object]:
        meta = {"meta/op": op} | ({"meta/layout": layout} if layout else {})
        request = encode_parts({**meta, **{f"in/{name}": inputs[name] for name in inputs}})
        if self._child is None:
            self._start()
        room = cache(lambda: _largest_reply(op, inputs))
        return _under("out/", self._exchange(request, self._timeout, room))

    def _start(self) -> None:
        try:
            self._child = Child(self._command)
            hello = self._exchange([], self._startup, lambda: 0)
            self.ops = _parse_hello(hello)
        except (TargetError, Fault, Unsupported, OSError) as error:
            self.stop()
            raise TargetError(f"the target could not start: {error}") from None

    def _exchange(self, request: list[Bytes], timeout: float, room: Callable[[], int]) -> Bundle:
        child = self._child
        assert child is not None
        intact = False
        try:
            reply = child.exchange(request, timeout, room)
            intact = "fault" not in reply and ("intact" in reply or "error" not in reply)
            for entry, failure in _FAILURES.items():
                if entry in reply:
                    raise failure(str(reply[entry])[:_LONGEST_REASON])
            return reply
        except BaseException:
            # A CUDA error sticks to its context, and a stray write may have hit anything.
            if not intact:
                self.stop()
            raise
        finally:
            self._log = child.log()

    def stop(self) -> None:
        """The next call gets a fresh process."""
        if self._child is not None:
            self._child.close()
            self._child = None


def _largest_reply(name: str, inputs: Arrays) -> int:
    """The bytes of every output in a 64-bit type, with masks unpacked, and of the inputs."""
    op = known_ops()[name]
    layout = op.output_layout(inputs)
    counts = (math.prod(layout[f.name][0]) * (32 if f.role is Role.MASK else 1) for f in op.outputs)
    return 8 * sum(counts) + sum(array.nbytes for array in inputs.values())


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
