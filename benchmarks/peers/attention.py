"""What the attention peers share: their arguments, the check and the timing.

A peer does all that it can beforehand, untimed: it may gather the pages, fold heads into rows and
build its mask. A *bound* attends to the same keys with no tree mask, so it does less than is asked,
and is checked against that smaller task.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks.torch_timing import tensors, torch_timer, trial_microseconds
from kdtr.bench.timing import Timer, graph_timer
from kdtr.bench.workload import Benchmark

MOST_ROW_ERROR = 0.03  # a row's, relative to its norm; a wrong mask gives about 1
MOST_FP8_ROW_ERROR = 0.2  # for peers that also round the queries and the softmax weights to fp8
MOST_LSE_ERROR = 0.01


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
        if self.is_mla:
            self.keys: Tensor = self.arguments["kv_cache"][:, :, None]
            self.values: Tensor = self.keys[..., : self.arguments["v_dim"]]
        else:
            self.keys, self.values = self.arguments["k_cache"], self.arguments["v_cache"]
        _, self.page_size, self.kv_heads, self.key_size = self.keys.shape
        self.value_size = self.values.shape[-1]
        self.is_fp8 = self.keys.element_size() == 1
        self.cache_scale: float = self.arguments.get("k_scale", 1.0)
        self.window: int | None = self.arguments.get("window")
        # A bound starts at the first page that some node sees.
        self.first_page = max(self.prefix - (self.window or self.prefix), 0) // self.page_size
        self.first = self.first_page * self.page_size
        self.end = self.prefix + self.nodes

    def for_each_request(self, value: int) -> Tensor:
        return torch.full((self.batch,), value, dtype=torch.int32, device=self.q.device)

    @cached_property
    def visible(self) -> Tensor:
        """[B, N, N] booleans."""
        node = torch.arange(self.nodes, device=self.q.device)
        return (self.arguments["visibility"][..., node // 32] >> node % 32 & 1).bool()

    def gathered(self) -> tuple[Tensor, Tensor]:
        """Keys and values as [B, H_kv, L, size], L being whole pages and a multiple of 64."""
        table = self.arguments["page_table"].long()
        padding = 0, 0, 0, -table.shape[1] * self.page_size % 64

        def gather(cache: Tensor) -> Tensor:
            rows = cache.view(torch.uint8)[table].view(cache.dtype)
            heads = rows.flatten(1, 2).transpose(1, 2).bfloat16()
            return torch.nn.functional.pad(heads, padding).contiguous()

        keys = gather(self.keys)
        return keys, keys[..., : self.value_size] if self.is_mla else gather(self.values)

    def folded_q(self) -> Tensor:
        """[B, H_kv, N * group, C]."""
        q = self.q.bfloat16().unflatten(2, (self.kv_heads, -1))
        return q.transpose(1, 2).flatten(2, 3).contiguous()

    def unfolded(self, output: Tensor) -> Tensor:
        rows = output.reshape(self.batch, self.kv_heads, self.nodes, -1, output.shape[-1])
        return rows.transpose(1, 2).flatten(2, 3)

    def bias(self, first: int, end: int) -> Tensor:
        """[B, 1, N * group, end - first]: 0 or -inf for the keys from `first` to `end`."""
        seen = torch.zeros(self.batch, self.nodes, end, dtype=torch.bool, device=self.q.device)
        seen[..., : self.prefix] = True
        seen[..., self.prefix : self.prefix + self.nodes] = self.visible
        if self.window:
            positions = self.prefix + self.visible.sum(-1, keepdim=True) - 1
            of_keys = torch.arange(end, device=self.q.device).repeat(self.batch, 1, 1)
            of_keys[..., self.prefix : self.end] = positions.mT
            seen &= of_keys > positions - self.window
        seen = seen[:, None, :, first:].repeat_interleave(self.heads // self.kv_heads, dim=2)
        return torch.where(seen, 0.0, -torch.inf).bfloat16()

    def _in_float64(self, masked: bool) -> tuple[Tensor, Tensor]:
        keys, values = (each[:, :, self.first : self.end].double() for each in self.gathered())
        scores = self.folded_q().double() * (self.scale * self.cache_scale) @ keys.mT
        if cap := self.arguments.get("softcap"):
            scores = cap * (scores / cap).tanh()
        if masked:
            scores += self.bias(self.first, self.end)
        lse = scores.logsumexp(-1, keepdim=True)
        if (sinks := self.arguments.get("sinks")) is not None:
            lse = lse.logaddexp(sinks.double().view(self.kv_heads, -1, 1).repeat(1, self.nodes, 1))
        output = scores.sub_(lse).exp_() @ values
        return self.unfolded(output) * self.cache_scale, self.unfolded(lse)[..., 0]

    @cached_property
    def expected(self) -> tuple[Tensor, Tensor]:
        """The output and its log-sum-exp."""
        return self._in_float64(masked=True)

    @cached_property
    def unmasked(self) -> tuple[Tensor, Tensor]:
        return self._in_float64(masked=False)


class Prepared(NamedTuple):
    call: Callable[[], Any]  # the part that is timed
    output: Callable[[Any], Tensor]  # from its result to [B, N, H, value size]


Prepare = Callable[[PeerInputs], Prepared]
Measure = Callable[[Benchmark], Timer]


class NotApplicableError(Exception):
    """The peer has no kernel for this shape."""


@lru_cache(maxsize=1)
def input_sets(benchmark: Benchmark) -> list[PeerInputs]:
    return [PeerInputs(tensors(each)) for each in benchmark.argument_sets]


def check(output: Tensor, expected: Tensor, most: float = MOST_ROW_ERROR) -> None:
    error = float(((output - expected).norm(dim=-1) / expected.norm(dim=-1)).max())
    if not error <= most:
        raise AssertionError(f"the output's worst row is off by {error:.3g}")


def checked_kernel(benchmark: Benchmark, **options: bool) -> Timer:
    """kdtr's own kernel, whose whole output gets the peers' check."""
    calls = benchmark.kernel_calls(**options)
    found, (output, lse) = (
        tensors(vars(calls[0].keywords["out"])),
        input_sets(benchmark)[0].expected,
    )
    check(found["output"], output)
    torch.testing.assert_close(found["lse"].double(), lse, rtol=0, atol=MOST_LSE_ERROR)
    return graph_timer(calls)


def checked_calls(benchmark: Benchmark, prepare: Prepare, masked: bool) -> list[Callable[[], Any]]:
    """One call for each set of arguments, once the first has given the right answer."""
    inputs = input_sets(benchmark)[0]
    prepared = list(map(prepare, input_sets(benchmark)))
    expected, _ = inputs.expected if masked else inputs.unmasked
    most = MOST_FP8_ROW_ERROR if inputs.is_fp8 else MOST_ROW_ERROR
    check(prepared[0].output(prepared[0].call()), expected, most)
    return [each.call for each in prepared]


def fastest_timer(benchmark: Benchmark, ways: Iterable[Prepare], masked: bool) -> Timer:
    """The time of the quickest way to run a peer. Trials choose it, and it is then timed anew."""
    candidates = [checked_calls(benchmark, prepare, masked) for prepare in ways]
    return torch_timer(min(candidates, key=trial_microseconds))


def peer(prepare: Prepare, masked: bool = True) -> Measure:
    """A peer with no settings, which is timed only on the usual heads in bfloat16."""

    def measure(benchmark: Benchmark) -> Timer:
        inputs = input_sets(benchmark)[0]
        if inputs.is_fp8 or not (inputs.is_mla or inputs.key_size == 128):
            raise NotApplicableError
        return torch_timer(checked_calls(benchmark, prepare, masked))

    return measure
