"""Imports a Python port and calls its functions. `check` does so only in its child process."""

import importlib
import importlib.util
import inspect
import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import ModuleType

import numpy as np

from kdtr.check.ragged import to_batch
from kdtr.check.targets.base import TargetError, Unsupported
from kdtr.check.targets.guarded import call_guarded
from kdtr.check.targets.memory import NUMPY, Memory, memory_for
from kdtr.check.targets.process import BUILTIN
from kdtr.errors import GpuUnavailableError
from kdtr.fixtures.op import Arrays, Op
from kdtr.fixtures.registry import OPS, known_ops

Function = Callable[..., object]
_LONGEST_NAME = 51  # that fits in a bundle after "out/"


class PortFunction:
    """A port's function for one op."""

    def __init__(self, op: Op, function: Function, memory: Memory) -> None:
        self.op = op
        self._function = function
        self.memory = memory
        self.on_device = memory.on_device
        try:
            parameters = list(inspect.signature(function).parameters.values())
        except ValueError:  # compiled functions may have no signature
            parameters = [inspect.Parameter("any", inspect.Parameter.VAR_KEYWORD)]
        takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters)
        named = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
        names, arguments = [each.name for each in named], {field.name for field in op.inputs}
        self._takes = {*arguments, *op.spec.options, "out"} & set(names)
        self._takes |= arguments if takes_all else set()
        self.optional_arguments = [n for n in op.spec.options if takes_all or n in self._takes]
        self.takes_out = "out" in self._takes
        self.unknown_parameters = [name for name in names if name not in self._takes]
        # A port may name an optional argument and give it no default.
        required = [each.name for each in named if each.default is each.empty]
        self._defaults = {f.name: f.default for f in op.inputs if f.optional and f.name in required}
        self._unknown = [name for name in required if name not in self._takes]

    def hint(self, error: BaseException) -> str:
        """What the signature, or else the error, suggests when the function raises."""
        required = [field.name for field in self.op.inputs if not field.optional]
        if self._unknown:
            mismatch = f"kdtr has no {', '.join(self._unknown)}"
        elif unused := [name for name in required if name not in self._takes]:
            mismatch = f"it has no parameter named {', '.join(unused)}"
        else:
            return self._arrays_hint(error)
        if (own := getattr(self._function, "__name__", "")) in known_ops().keys() - {self.op.name}:
            return f"; note that this function is the op {own}: name it {own}, not {self.op.name}"
        return (
            f"; note that {mismatch}: whole batches are passed by keyword, as "
            f"{', '.join(required)} (kdtr.porting wraps functions of one request)"
        )

    def _arrays_hint(self, error: BaseException) -> str:
        """For a tensor's method that is called on a numpy array, or torch refusing one."""
        text = str(error)
        wants_tensor = isinstance(error, AttributeError) or "Tensor" in text
        if self.memory is NUMPY and wants_tensor and "numpy.ndarray" in text:
            return "; note that arrays are numpy's: for torch's, set KDTR_ARRAYS = \"torch-cpu\""
        return ""

    def __call__(self, inputs: Arrays, layout: str = "") -> Arrays:
        call, out = self.bound(inputs), self.takes_out
        result = call_guarded(self.op, call, inputs, self.memory, out=out, layout=layout)
        return self.reply(inputs, result)

    def bound(self, inputs: Arrays) -> Function:
        """What to call with these inputs, once they are the port's kind of arrays."""
        spec = self.op.spec
        for name in self.op.requirable:
            if name in self._defaults and name not in inputs:
                raise Unsupported(f"the port requires {name}")
        flags = {name: name in spec.options_in(inputs) for name in spec.type_options}
        return partial(self._call, **flags)

    def reply(self, inputs: Arrays, result: Mapping[str, object]) -> Arrays:
        """On the host. An output that the op lacks is empty, so that its name can be reported."""
        op = self.op
        given = {name: value for name, value in result.items() if value is not None}
        shapes = op.output_layout(inputs)
        return {ascii(str(name))[1:-1][:_LONGEST_NAME]: np.empty(0) for name in given} | {
            field.name: to_batch(op.spec, field, given[field.name], shapes[field.name][0])
            for field in op.outputs
            if field.name in given
        }

    def _call(self, **arguments: object) -> object:
        taken = {name: value for name, value in arguments.items() if name in self._takes}
        return self._function(**self._defaults | taken)


def load_port(impl: str) -> dict[str, PortFunction]:
    """The functions of `impl`, which is "gpu", a path to a .py file or a module's name."""
    if impl == BUILTIN:
        module, memory = builtin_port()
    else:
        is_path = impl.endswith(".py") or os.sep in impl
        # Python would take cached bytecode for that of an edit of the same size and second.
        setting, sys.dont_write_bytecode = sys.dont_write_bytecode, True
        try:
            module = _import_file(Path(impl)) if is_path else _import_module(impl)
        finally:
            sys.dont_write_bytecode = setting
        memory = memory_for(getattr(module, "KDTR_ARRAYS", "numpy"))
    ops = OPS if impl == BUILTIN else known_ops()
    functions = {
        name: PortFunction(op, getattr(module, name), memory)
        for name, op in ops.items()
        if callable(getattr(module, name, None))
    }
    if not functions:
        raise TargetError(f"{impl} has no function named after an op ({', '.join(ops)})")
    if impl == BUILTIN:  # the kernels take every type without a parameter that asks for it
        for name, function in functions.items():
            function.optional_arguments = OPS[name].spec.options
    return functions


def builtin_port() -> tuple[ModuleType, Memory]:
    """The built-in kernels. Imported here, so that other ports load nothing of them."""
    from kdtr import gpu
    from kdtr.gpu.runtime.device import load_cupy

    try:
        load_cupy()
    except GpuUnavailableError as error:
        hint = "to judge a port of your own, which needs no GPU, pass --impl FILE.py"
        raise TargetError(f"{str(error).rstrip('.')}; {hint}") from None
    # The kernels must run on the current stream. A device-wide sync would hide one that did not.
    return gpu, replace(memory_for("cupy"), wait=lambda: None)


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise TargetError(f"there is no file {path}")
    # Its own name lets its siblings import it, unless that would displace a loaded module.
    name = f"_port_{path.stem}" if path.stem in sys.modules else path.stem
    spec = importlib.util.spec_from_file_location(name, path.absolute())
    if spec is None or spec.loader is None:
        raise TargetError(f"{path} is not a .py file")
    sys.path.insert(0, str(path.resolve().parent))
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _import_module(name: str) -> ModuleType:
    sys.path.insert(0, os.getcwd())  # as `python -m` does
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if f"{name}.".startswith(f"{error.name}."):
            raise TargetError(f"there is no module {name}; a file's name must end in .py") from None
        raise
