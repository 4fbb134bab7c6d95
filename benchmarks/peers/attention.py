"""What the attention peers share: their arguments, the check and the timing.

A peer does all that it can beforehand, untimed: it may gather the pages, fold heads into rows and
build its mask.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks.torch_timing import tensors, torch_microseconds
from kdtr import gpu
from kdtr.bench.workload import Benchmark

MOST_ROW_ERROR = 0.03  # a row's, relative to its norm; a wrong mask gives about 1


@dataclass
class PeerInputs:
    """One set of arguments. All requests have the same prefix length and a full tree."""

    arguments: dict[str, Any]

    def __post_init__(self) -> None:
        self.q: Tensor = self.arguments["q"]
        self.scale: float = self.arguments["scale"]
        self.batch, self.nodes, self.heads, _ = self.q.shape
        self.prefix = int(self.arguments["prefix_len"][0])
        self.is_mla = "kv_cache" in self.arguments
        self.kv_heads = 1 if self.is_mla else self.arguments["k_cache"].shape[2]

    @cached_property
    def visible(self) -> Tensor:
        """[B, N, N] booleans."""
        node = torch.arange(self.nodes, device="cuda")
        return (self.arguments["visibility"][..., node // 32] >> node % 32 & 1).bool()

    def gathered(self) -> tuple[Tensor, Tensor]:
        """Keys and values as [B, H_kv, L, size], L being a whole number of pages."""
        table = self.arguments["page_table"].long()
        if self.is_mla:
            keys = self.arguments["kv_cache"][table].flatten(1, 2)[:, None]
            return keys, keys[..., : self.arguments["v_dim"]]
        keys, values = (
            self.arguments[name][table].flatten(1, 2).transpose(1, 2).contiguous()
            for name in ("k_cache", "v_cache")
        )
        return keys, values

    def folded_q(self) -> Tensor:
        """[B, H_kv, N * group, C]."""
        return self.q.unflatten(2, (self.kv_heads, -1)).transpose(1, 2).flatten(2, 3).contiguous()

    def unfolded(self, output: Tensor) -> Tensor:
        rows = output.reshape(self.batch, self.kv_heads, self.nodes, -1, output.shape[-1])
        return rows.transpose(1, 2).flatten(2, 3)

    def bias(self, first: int, end: int) -> Tensor:
        """[B, 1, N * group, end - first]: 0 or -inf for the keys from `first` to `end`."""
        seen = torch.zeros(self.batch, self.nodes, end, dtype=torch.bool, device="cuda")
        seen[..., : self.prefix] = True
        seen[..., self.prefix : self.prefix + self.nodes] = self.visible
        seen = seen[:, None, :, first:].repeat_interleave(self.heads // self.kv_heads, dim=2)
        return torch.where(seen, 0.0, -torch.inf).to(self.q.dtype)

    def expected(self) -> Tensor:
        keys, values = self.gathered()
        scores = self.folded_q().double() @ keys.double().mT * self.scale
        return self.unfolded((scores + self.bias(0, keys.shape[2])).softmax(-1) @ values.double())


class Prepared(NamedTuple):
    call: Callable[[], Any]  # the part that is timed
    output: Callable[[Any], Tensor]  # from its result to [B, N, H, value size]


def check(name: str, output: Tensor, expected: Tensor) -> None:
    error = float(((output - expected).norm(dim=-1) / expected.norm(dim=-1)).max())
    if not error <= MOST_ROW_ERROR:
        raise AssertionError(f"{name} is wrong: its worst row is off by {error:.3g}")


def checked_kernel(benchmark: Benchmark, **options: bool) -> float:
    """kdtr's own kernel, whose whole output gets the peers' check too."""
    inputs = PeerInputs(tensors(benchmark.argument_sets[0]))
    result = getattr(gpu, benchmark.workload.op)(**benchmark.argument_sets[0], **options)
    check("kdtr", tensors(vars(result))["output"], inputs.expected())
    return benchmark.kernel_microseconds(**options)


def peer(prepare: Callable[[PeerInputs], Prepared]) -> Callable[[Benchmark], float]:
    def measure(benchmark: Benchmark) -> float:
        input_sets = [PeerInputs(tensors(each)) for each in benchmark.argument_sets]
        prepared = [prepare(inputs) for inputs in input_sets]
        check(prepare.__name__, prepared[0].output(prepared[0].call()), input_sets[0].expected())
        return torch_microseconds([each.call for each in prepared])

    return measure
