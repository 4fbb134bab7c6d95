"""Makes a float32 model round as a sound engine might."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.overrides import TorchFunctionMode

from kdtr.audit.rounding import BITS, Precision

NEAR_TIE = 4  # in a router: this many rounding errors of its scores' range, or half their size


def rounded(value: Any, dtype: str) -> Any:
    """To the bits of `dtype`, but not to its range: an engine scales what would not fit."""
    if type(value) is tuple:
        return tuple(rounded(each, dtype) for each in value)
    if not isinstance(value, Tensor) or value.dtype != torch.float32:
        return value
    dropped = 24 - BITS[dtype]
    return ((value.view(torch.int32) + (1 << dropped - 1)) & -(1 << dropped)).view(torch.float32)


class RoundedCache(transformers.DynamicCache):  # type: ignore[misc]
    def __init__(self, config: Any, dtype: str) -> None:
        super().__init__(config=config)
        self._stored = dtype

    def update(self, keys: Tensor, values: Tensor, *others: Any, **keywords: Any) -> Any:
        return super().update(self._store(keys), self._store(values), *others, **keywords)

    def _store(self, rows: Tensor) -> Tensor:
        """Small values also underflow, as they do in a cache without scales."""
        cast = rows.to(getattr(torch, self._stored)).float()
        return torch.where(rows.abs() < 1, cast, rounded(rows, self._stored))


@contextmanager
def rounding(precision: Precision, *models: Any) -> Iterator[None]:
    """Round what each module takes and gives. Engines quantize no output head."""

    def quantized(module: Any, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        return rounded(inputs[0], precision.linear), *inputs[1:]

    dtype = precision.dtype
    with ExitStack() as hooks:
        for name, module in (each for model in models for each in model.named_modules()):
            hooks.enter_context(module.register_forward_pre_hook(lambda _, x: rounded(x, dtype)))
            hooks.enter_context(module.register_forward_hook(lambda _, x, y: rounded(y, dtype)))
            has_weights = isinstance(module, torch.nn.Linear) or name.endswith(".experts")
            if precision.linear != dtype and has_weights and name != "lm_head":
                hooks.enter_context(module.register_forward_pre_hook(quantized))
        yield


class Flipping(TorchFunctionMode):  # type: ignore[misc]
    """Each router takes the next expert in place of its last, where rounding could swap them."""

    def __init__(self, precision: Precision) -> None:
        super().__init__()
        self._near = NEAR_TIE * 2.0**-precision.bits

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func not in (torch.topk, Tensor.topk):
            return result
        scores, k = args[0], result.indices.shape[-1]
        if k >= scores.shape[-1]:
            return result
        values, indices = scores.topk(k + 1)
        finite = scores.nan_to_num(neginf=0)
        spread = torch.maximum(finite.amax(-1) - finite.amin(-1), finite.abs().amax(-1) / 2)
        near = values[..., k - 1] - values[..., k] < self._near * spread
        indices[..., k - 1] = torch.where(near, indices[..., k], indices[..., k - 1])
        return type(result)((values[..., :k], indices[..., :k].contiguous()))
