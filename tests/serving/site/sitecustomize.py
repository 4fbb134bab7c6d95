"""Lets SGLang serve text models without sglang-kernel, torchvision and its other large packages.

Where SGLang imports a missing package and has no `try` of its own, it gets a placeholder. Those
raise if they are called after SGLang has loaded, except for the few that are written out below.
"""

import builtins
import dis
import sys

real_import = builtins.__import__


def assign_req_to_token_pool_cpu(rows, table, starts, ends, slots, _width):
    counts = (ends - starts).tolist()
    for row, start, own in zip(rows, starts, slots[: sum(counts)].split(counts), strict=True):
        table[row, start : start + len(own)] = own


def assign_extend_cache_locs_cpu(rows, table, starts, ends, slots, _width):
    parts = [table[row, start:end] for row, start, end in zip(rows, starts, ends, strict=True)]
    slots[: sum(map(len, parts))] = sys.modules["torch"].cat(parts)


def copy_all_layer_kv_cache_cpu(_pointers, _strides, to, source):
    assert to.equal(source), "only the warm-up may copy slots"


def rmsnorm(x, weight, eps=1e-6, out=None, enable_pdl=None):
    normed = sys.modules["torch"].rms_norm(x, weight.shape, weight, eps)
    return normed if out is None else out.copy_(normed)


def fused_add_rmsnorm(x, residual, weight, eps=1e-6, enable_pdl=None):
    residual += x
    rmsnorm(residual, weight, eps, out=x)


def silu_and_mul(x, out=None):
    torch, (gate, up) = sys.modules["torch"], x.chunk(2, -1)
    return torch.mul(torch.nn.functional.silu(gate), up, out=out)


def moe_sum_reduce(x, out, routed_scaling_factor=1.0):
    out.copy_(x.sum(1) * routed_scaling_factor)


def weak_ref_tensor(tensor):
    return tensor


def is_arch_support_pdl():
    return sys.modules["torch"].cuda.get_device_capability()[0] >= 9


def frames():
    frame = sys._getframe()
    while frame := frame.f_back:
        yield frame


class Placeholder(type):
    """A class, so that it can also be a base class or an annotation."""

    def __getattr__(cls, name):
        if name.startswith("__") or cls.__bases__ != (object,):
            raise AttributeError(name)
        written = globals().get(name) if cls.__name__.startswith("sgl_kernel") else None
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
