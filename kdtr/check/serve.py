"""The child's side of `targets/process.py`, for ports written in Python."""

import io
import os
import sys
import traceback
from contextlib import redirect_stderr
from pathlib import Path
from typing import BinaryIO

import numpy as np

from kdtr.check.ports import PortFunction, load_port
from kdtr.check.targets.base import Fault, TargetError, Unsupported, failure_reply
from kdtr.check.targets.process import BUILTIN, PROTOCOL, under
from kdtr.container import Bundle, Bytes, encode_parts, receive
from kdtr.fixtures.registry import known_ops

_GPU_DRIVERS = b"/libcuda.so", b"/libamdhip64.so"


def main(impl: str, plugin_folders: list[str]) -> None:
    requests, replies = _claim_pipes()
    sys.path += [folder for folder in plugin_folders if folder not in sys.path]
    with redirect_stderr(io.StringIO()):  # the parent has reported any broken plug-in
        known_ops()

    def send(message: list[Bytes]) -> None:
        replies.writelines(message)
        replies.flush()

    try:
        functions = load_port(impl)
    except (Exception, SystemExit) as error:
        send(encode_parts(failure_reply("error", describe_exception(error))))
        return
    ops = {
        # The kernels have parameters of their own, such as `stream`.
        f"ops/{op}": " ".join(each.optional_arguments + each.unknown_parameters * (impl != BUILTIN))
        for op, each in functions.items()
    }
    send(encode_parts({"protocol": np.int32(PROTOCOL), **ops}))
    while requests.peek(1):
        send(_answer(functions, receive(requests)))


def _claim_pipes() -> tuple[io.BufferedReader, BinaryIO]:
    """Keep the protocol's pipes from the port, so that even C code may print or read freely."""
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    os.dup2(2, 1)
    return requests, replies


def _answer(functions: dict[str, PortFunction], request: Bundle) -> list[Bytes]:
    function = functions[str(request["meta/op"])]
    inputs = {name: np.asarray(value) for name, value in under("in/", request).items()}
    try:
        outputs = function(inputs, str(request.get("meta/layout", "")))
        return encode_parts({f"out/{name}": value for name, value in outputs.items()})
    except Unsupported as refusal:
        return encode_parts(failure_reply("unsupported", str(refusal)))
    except Fault as fault:
        return encode_parts(failure_reply("fault", str(fault)))
    except Exception as error:
        reply = failure_reply("error", describe_exception(error) + function.hint(error))
        at_risk = function.on_device or _has_gpu_driver()
        return encode_parts(reply if at_risk else reply | {"intact": ""})


def _has_gpu_driver() -> bool:
    """A port on host arrays may still use a GPU, through any library, and ruin its context."""
    try:
        libraries = Path("/proc/self/maps").read_bytes()
    except OSError:
        return sys.platform != "darwin"  # which has no such driver
    return any(name in libraries for name in _GPU_DRIVERS)


def describe_exception(error: BaseException) -> str:
    """One line that says what went wrong, and where in the port."""
    text = str(error)
    if not isinstance(error, TargetError):
        text = f"{type(error).__name__}: {text}".removesuffix(": ")
        ours = (str(Path(__file__).parent.parent) + os.sep, "<frozen")
        frames = traceback.extract_tb(error.__traceback__)
        places = [
            f"{frame.filename}:{frame.lineno}"
            for frame in frames
            if not frame.filename.startswith(ours)
        ]
        if places:
            text += f" (at {', from '.join(reversed(places[-3:]))})"
    return text
