"""A child process that exchanges bundles on stdin and stdout, and cannot block or outlive us."""

import os
import selectors
import signal
import subprocess
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress

from kdtr.check.targets.base import TargetError
from kdtr.container import HEADER_SIZE, MAGIC, Bundle, Bytes, decode, framed_size
from kdtr.errors import FormatError

_CHUNK = 1 << 16
_SPARE_BYTES = 128 << 20  # that any bundle may take, for text and for entries that kdtr ignores
_LOG_BYTES = 4096
_LOG_LINES = 20
_STRAY_BYTES = 80
# How often to poll for the child's exit. Its pipes may stay open in processes that it started.
_POLL_SECONDS = 0.02
# Leads the child's process group and kills all of it when its stdin closes, which happens however
# this process ends, even by SIGKILL.
_WATCHDOG = ("/bin/sh", "-c", "read _; kill -s KILL 0")
# The exit statuses with which a shell reports that its command did not start or was killed.
_SHELL_STATUSES = {126: " (not executable)", 127: " (command not found)"}
_SHELL_SIGNAL = 128


class Child:
    def __init__(self, command: Sequence[str]) -> None:
        pipe = subprocess.PIPE
        self._unsent: list[memoryview] = []
        self._received = bytearray()
        self._log = b""
        with ExitStack() as stack:
            watchdog = stack.enter_context(subprocess.Popen(_WATCHDOG, stdin=pipe, process_group=0))
            self._process = process = stack.enter_context(
                subprocess.Popen(
                    command, stdin=pipe, stdout=pipe, stderr=pipe, process_group=watchdog.pid
                )
            )
            stack.callback(self._kill, watchdog.pid)
            assert process.stdin and process.stdout and process.stderr  # noqa: PT018
            self._stdin, self._stdout = process.stdin.fileno(), process.stdout.fileno()
            self._stderr = process.stderr.fileno()
            self._selector = stack.enter_context(selectors.DefaultSelector())
            for descriptor in (self._stdin, self._stdout, self._stderr):
                os.set_blocking(descriptor, False)
            for descriptor in (self._stdout, self._stderr):
                self._selector.register(descriptor, selectors.EVENT_READ)
            self._resources = stack.pop_all()

    def finish(self, timeout: float) -> None:
        """End its input and give it time to leave, so that a profiler can write its report."""
        assert self._process.stdin
        self._process.stdin.close()
        deadline = time.monotonic() + timeout
        while self._process.poll() is None and time.monotonic() < deadline:
            self._pump(_POLL_SECONDS)
            self._received.clear()

    def close(self) -> None:
        """Kill the child and everything that it started."""
        self._resources.close()

    def log(self) -> str:
        """The last lines of stderr since the latest request."""
        return "\n".join(self._log.decode(errors="replace").splitlines()[-_LOG_LINES:])

    def exchange(self, request: Sequence[Bytes], timeout: float, room: int) -> Bundle:
        """Send the parts of `request`, if any, and return the next bundle that comes back.

        `room` is the most bytes that its arrays can need.
        """
        self._log = b""
        self._unsent = [memoryview(part) for part in request]
        if request:
            self._selector.register(self._stdin, selectors.EVENT_WRITE)
        deadline = time.monotonic() + timeout
        answered = "answered" if request else "sent its hello"
        try:
            while not self._answered(room):
                if time.monotonic() > deadline:
                    raise self._timed_out(timeout, awaits_hello=not request)
                # Asked first, so that all that it wrote before it ended is read below.
                status = self._process.poll()
                if not self._pump(_POLL_SECONDS if status is None else 0) and status is not None:
                    raise TargetError(f"{_describe_exit(status)} before it {answered}")
            self._pump(0)
            if self._unsent:
                raise TargetError("answered before it had read the request")
            return self._take_reply()
        except FormatError as error:
            raise TargetError(f"answered unreadably: {error}", "an unreadable answer") from None

    def _answered(self, room: int) -> bool:
        self._refuse_prints(self._received)
        if len(self._received) < HEADER_SIZE:
            return False
        size = framed_size(self._received[:HEADER_SIZE])
        if size > (most := _SPARE_BYTES + room):
            raise FormatError(f"its header claims {size:,} bytes, but it can need only {most:,}")
        return len(self._received) >= size

    def _take_reply(self) -> Bundle:
        received, self._received = self._received, bytearray()
        size = framed_size(received)
        try:
            reply = decode(memoryview(received)[:size])
        except FormatError as error:
            raise FormatError(f"{error}; did it print on stdout while it wrote this?") from None
        if rest := received[size:]:
            self._refuse_prints(rest)
            raise FormatError("bytes after the end: did it send two bundles?")
        return reply

    def _refuse_prints(self, data: bytearray) -> None:
        """Raise unless `data` may be the start of a bundle."""
        if MAGIC.startswith(data[: len(MAGIC)]):
            return
        self._pump(_POLL_SECONDS)  # the rest of the line, and its stderr
        text = data[:_STRAY_BYTES].partition(MAGIC)[0].decode(errors="backslashreplace")
        raise TargetError(
            f"printed {text!r} on stdout, which is only for bundles: send stray prints to stderr",
            "a stray print on stdout",
        )

    def _timed_out(self, timeout: float, awaits_hello: bool) -> TargetError:
        message = f"timed out: no {'hello' if awaits_hello else 'answer'} within {timeout:g} s"
        if self._received:
            message += f", only {len(self._received)} bytes of one: does it flush stdout?"
        elif awaits_hello:
            message += "; it must write its hello and flush stdout before it reads"
        return TargetError(message)

    def _pump(self, wait: float) -> bool:
        """Move whatever is ready, on all pipes at once so that none can fill up and block."""
        ready = self._selector.select(wait)
        for key, _ in ready:
            if key.fd == self._stdin:
                self._send()
            elif not (data := os.read(key.fd, _CHUNK)):
                self._selector.unregister(key.fd)
            elif key.fd == self._stdout:
                self._received += data
            else:
                self._log = (self._log + data)[-_LOG_BYTES:]
        return bool(ready)

    def _send(self) -> None:
        try:
            sent = os.writev(self._stdin, self._unsent)
            while self._unsent and sent >= len(self._unsent[0]):
                sent -= len(self._unsent.pop(0))
            if sent:
                self._unsent[0] = self._unsent[0][sent:]
            finished = not self._unsent
        except BrokenPipeError:
            finished = True  # its exit status will say more than the broken pipe does
        if finished:
            self._selector.unregister(self._stdin)

    def _kill(self, group: int) -> None:
        # macOS answers EPERM for a group that holds only zombies.
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(group, signal.SIGKILL)
        self._process.kill()  # it may have left the group


def _describe_exit(status: int) -> str:
    if status < 0:
        return f"crashed with signal {-status} ({signal.strsignal(-status)})"
    if (number := status - _SHELL_SIGNAL) in signal.valid_signals():
        return f"{_describe_exit(-number)}, going by its exit status {status},"
    return f"exited with status {status}{_SHELL_STATUSES.get(status, '')}"
