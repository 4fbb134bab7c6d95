"""Lets SGLang serve text models without sglang-kernel, torchvision and its other large packages.

Where SGLang imports a missing package and has no `try` of its own, it gets a placeholder. Those
raise if they are called after SGLang has loaded, except for the few in `stand_ins`.
"""

import builtins
import dis
import sys

real_import = builtins.__import__


def frames():
    frame = sys._getframe()
    while frame := frame.f_back:
        yield frame


class Placeholder(type):
    """A class, so that it can also be a base class or an annotation."""

    def __getattr__(cls, name):
        if name.startswith("__") or cls.__bases__ != (object,):
            raise AttributeError(name)
        is_kernel = cls.__name__.startswith("sgl_kernel")
        written = is_kernel and vars(real_import("stand_ins")).get(name)
        return written or Placeholder(f"{cls.__name__}.{name}", (), {})

    def __call__(cls, *args, **kwargs):
        if cls.__bases__ != (object,):
            return super().__call__(*args, **kwargs)
        loading = (f.f_globals["__name__"] for f in frames() if f.f_code.co_name == "<module>")
        if not any(name.startswith("sglang.") for name in loading):
            raise ModuleNotFoundError(f"{cls.__name__} was called, but is not installed")
        return cls


def forgiving_import(name, globals=None, locals=None, fromlist=(), level=0):
    try:
        return real_import(name, globals, locals, fromlist, level)
    except ImportError:
        importer = sys._getframe(1)
        handlers = dis.Bytecode(importer.f_code).exception_entries
        is_handled = any(each.start <= importer.f_lasti < each.end for each in handlers)
        by_sglang = importer.f_globals["__name__"].startswith("sglang.")
        if is_handled or not by_sglang or level or name.startswith("sglang"):
            raise
        return Placeholder(name, (), {})


builtins.__import__ = forgiving_import
# This module reads torchvision's enums as it loads, and serves only images.
IMAGES = "sglang.srt.multimodal.exact_gpu_image_preprocess"
sys.modules[IMAGES] = Placeholder(IMAGES, (), {"__spec__": None})
