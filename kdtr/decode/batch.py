"""A batch's requests: their checks, and the state that a decode step reads and updates."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kdtr.decode.support import check_length, text_config
from kdtr.errors import InputError
from kdtr.spec.values import integer, real


@dataclass(frozen=True)
class State:
    """Arguments of `DecodeStep`, on the model's device."""

    prefix_len: Tensor
    root_token: Tensor
    stop_tokens: Tensor | None
    max_commit: Tensor
    temperature: Tensor | None  # None when all requests are greedy
    uniform: Tensor | None
    filters: dict[str, Tensor]  # those that some sampled request has turned on

    def arguments(self) -> dict[str, Tensor | None]:
        return {name: each for name, each in vars(self).items() if name != "filters"} | self.filters

    def count_down(self, commit_len: Tensor) -> None:
        """After a commit: lower `max_commit`, to 0 for a request that has reached a stop token."""
        self.max_commit.sub_(commit_len)
        if self.stop_tokens is not None:
            self.max_commit.mul_((self.root_token[:, None] != self.stop_tokens).all(dim=1))


class Batch:
    """The requests and their outputs so far. A prompt's last token is its first tree's root."""

    def __init__(
        self,
        model: Any,
        prompts: Any,
        max_new_tokens: Any,
        stop_tokens: Any,
        temperature: Any,
        filters: dict[str, Any],
    ) -> None:
        vocabulary = text_config(model).vocab_size
        self.prompts = [
            _tokens(f"prompts[{b}]", prompt, vocabulary)
            for b, prompt in enumerate(_listed("prompts", prompts))
        ]
        if [] in self.prompts:
            raise InputError(f"prompts[{self.prompts.index([])}] is empty: it needs a token")
        self.remaining = self._each("max_new_tokens", max_new_tokens, _count)
        self._temperatures = self._each("temperature", temperature, _temperature)
        self._filters = {}
        self.sampling = {"temperature": self._temperatures}  # each has a value for each request
        for name, check, off, dtype in (
            ("top_k", _count, 0, torch.int32),
            ("top_p", _share, 1, torch.float32),
            ("min_p", _share, 0, torch.float32),
        ):
            values = self._each(name, off if filters[name] is None else filters[name], check)
            self.sampling[name] = values
            if any(t and each != off for t, each in zip(self._temperatures, values, strict=True)):
                self._filters[name] = torch.tensor(values, dtype=dtype, device="cpu")
        if stop_tokens is None:
            eos = _plain(model.generation_config.eos_token_id)
            self._stops = [] if eos is None else np.ravel(eos).tolist()
        else:
            stops = _plain(stop_tokens)
            stops = [stops] if isinstance(stops, int) else stops
            self._stops = _tokens("stop_tokens", stops, vocabulary)
        self.full_lengths = [len(p) + n for p, n in zip(self.prompts, self.remaining, strict=True)]
        check_length(model, max(self.full_lengths, default=0))
        self.outputs: list[list[int]] = [[] for _ in self.prompts]

    def sequences(self) -> list[list[int]]:
        return [prompt + new for prompt, new in zip(self.prompts, self.outputs, strict=True)]

    def extend(self, request: int, tokens: list[int]) -> None:
        self.outputs[request] += tokens
        self.remaining[request] -= len(tokens)
        if tokens[-1] in self._stops:
            self.remaining[request] = 0

    def state(self, budget: int, device: torch.device) -> State:
        def integers(values: list[int]) -> Tensor:
            return torch.tensor(values, dtype=torch.int32, device=device)

        temperatures = torch.tensor(self._temperatures, dtype=torch.float32, device=device)
        sampled = any(self._temperatures)
        return State(
            prefix_len=integers([len(prompt) - 1 for prompt in self.prompts]),
            root_token=integers([prompt[-1] for prompt in self.prompts]),
            stop_tokens=integers(self._stops) if self._stops else None,
            max_commit=integers(self.remaining),
            temperature=temperatures if sampled else None,
            uniform=temperatures.new_zeros((len(temperatures), budget + 1)) if sampled else None,
            filters={name: values.to(device) for name, values in self._filters.items()},
        )

    def _each(self, name: str, value: Any, check: Callable[[str, Any], float]) -> list[Any]:
        """One value for all requests, or one for each."""
        value = _plain(value)
        if not isinstance(value, Sequence) or isinstance(value, str):
            return [check(name, value)] * len(self.prompts)
        if len(value) != len(self.prompts):
            raise InputError(f"{name} has {len(value)} values for {len(self.prompts)} prompts")
        return [check(f"{name}[{b}]", each) for b, each in enumerate(value)]


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _listed(name: str, value: Any) -> Sequence[Any]:
    value = _plain(value)
    if not isinstance(value, Sequence) or isinstance(value, str | bytes):
        raise InputError(f"{name} must be a list, not {type(value).__name__}")
    return value


def _tokens(name: str, value: Any, vocabulary: int) -> list[int]:
    tokens = _listed(name, value)
    return [integer(f"{name}[{i}]", each, 0, vocabulary - 1) for i, each in enumerate(tokens)]


def _count(name: str, value: Any) -> int:
    return integer(name, value, 0)


def _temperature(name: str, value: Any) -> float:
    if not 0 <= (temperature := real(name, value)) < math.inf:
        raise InputError(f"{name} must be finite and not negative, not {temperature}")
    return temperature


def _share(name: str, value: Any) -> float:
    if not 0 <= (share := real(name, value)) <= 1:
        raise InputError(f"{name} must be from 0 to 1, not {share}")
    return share
