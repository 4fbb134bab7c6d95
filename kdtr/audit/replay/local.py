"""A plain transformers model as the target.

The truth is a root-to-leaf path, run as a causal sequence with no cache. Two faster ways are used
if they give the same numbers on the trace's longest text: a cache of the prefix that each leaf
copies, or one pass over the whole tree with a mask.
"""

import copy
import inspect
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor
from torch.overrides import TorchFunctionMode

from kdtr.audit.replay.target import BITS, Floats, Path, Scores, leaves
from kdtr.errors import InputError

CHUNK = 512  # tokens of a prefix in one pass
NEAR_TIE = 4  # in a router: this many rounding errors of its scores' range, or half their size
BATCH = 16  # leaves in one pass
SAME = 2.0**-13  # two ways agree if they differ by this share of the largest logit at most


def load(kind: Any, name: str, flag: str) -> Any:
    transformers.logging.disable_progress_bar()
    try:
        model, facts = kind.from_pretrained(name, dtype=torch.float32, output_loading_info=True)
    except Exception as error:  # a config of another kind fails in many ways
        raise InputError(f"{flag} {name} cannot be loaded: {error}") from None
    if missing := facts["missing_keys"]:
        raise InputError(f"{flag} {name} lacks weights, such as {min(missing)}")
    if getattr(model.config.get_text_config(), "attn_logit_softcapping", None):
        model.set_attn_implementation("eager")  # sdpa drops the cap
    return model.to("cuda" if torch.cuda.is_available() else "cpu").eval().requires_grad_(False)


@contextmanager
def rounding(dtype: str, *models: Any) -> Iterator[None]:
    """Round what each module takes and gives to the precision of `dtype`."""

    def rounded(value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(rounded, value))
        if not isinstance(value, Tensor) or value.dtype != torch.float32:
            return value
        dropped = 24 - BITS[dtype]
        bits = (value.view(torch.int32) + (1 << dropped - 1)) & -(1 << dropped)
        return bits.view(torch.float32)

    with ExitStack() as hooks:
        for module in (each for model in models for each in model.modules()):
            hooks.enter_context(module.register_forward_pre_hook(lambda _, x: rounded(x)))
            hooks.enter_context(module.register_forward_hook(lambda _, x, y: rounded(y)))
        yield


class Flipping(TorchFunctionMode):  # type: ignore[misc]
    """Each router takes the next expert in place of its last, where rounding could swap them."""

    def __init__(self, dtype: str) -> None:
        super().__init__()
        self._near = NEAR_TIE * 2.0 ** -BITS[dtype]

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


class LocalModel:
    def __init__(self, name: str, longest: list[int]) -> None:
        model = load(transformers.AutoModelForCausalLM, name, "--model")
        self.model, self._config = model, model.config.get_text_config()
        self.vocabulary: int = model.get_input_embeddings().num_embeddings
        self.has_experts = any("experts" in name for name, _ in model.named_parameters())
        self._caches: dict[str | None, tuple[list[int], Any]] = {}  # for each kind of run
        # transformers has renamed it, and its recurrent models had a name of their own.
        names = {"cache", "cache_params"} & set(inspect.signature(model.forward).parameters)
        self._cache_keyword = min(names, default="past_key_values")
        self._choose_way([token % self.vocabulary for token in longest[:-1] or longest])

    def exact(self, prefix: list[int], paths: Sequence[Path], wanted: set[int]) -> Scores:
        return _scores(self._way(prefix, paths, None))

    def rounded(
        self, prefix: list[int], paths: Sequence[Path], exact: Scores, dtype: str
    ) -> Floats:
        with rounding(dtype, self.model):
            return _scores(self._way(prefix, paths, dtype)).log_probs

    def flipped(self, prefix: list[int], paths: Sequence[Path], dtype: str) -> Floats | None:
        if not self.has_experts:
            return None
        with Flipping(dtype):
            return _scores(self._way(prefix, paths, f"flipped {dtype}")).log_probs

    def masked(
        self, prefix: list[int], tokens: list[int], positions: list[int], seen: list[list[int]]
    ) -> Scores:
        return _scores(self._masked(prefix, tokens, positions, seen, None))

    def _choose_way(self, text: list[int]) -> None:
        prefix, stem = text[:-6], tuple(text[-6:])
        others = tuple((token + 1) % self.vocabulary for token in stem)
        paths = [stem[:1] + others, stem + others[:1]]
        self._way = self._plainly
        try:
            truth = self._plainly(prefix, paths[1:], None)[0]
        except IndexError:
            raise InputError(f"--model takes no text of {len(text) + 1} tokens") from None
        for way in (self._by_mask, self._by_leaves, self._plainly):
            self._way, self.takes_masks = way, way == self._by_mask
            self._caches.clear()
            with suppress(Exception):  # models refuse a mask or a copied cache in many ways
                self._way(prefix[:-2], paths, None)
                if (
                    self._way(prefix, paths, None)[1] - truth
                ).abs().max() <= SAME * truth.abs().max():
                    break

    def run(self, tokens: list[list[int]], cache: Any = None, **keywords: Any) -> Any:
        if cache is not None:
            keywords |= {self._cache_keyword: cache, "use_cache": True}
        return self.model(torch.tensor(tokens, device=self.model.device), **keywords)

    def _cache(self, prefix: list[int], run: str | None) -> Any:
        held, cache = self._caches.pop(run, ([], None))
        if cache is None or prefix[: len(held)] != held:
            # With no config it keeps every row, also those that have left a window.
            config = None if self.takes_masks else self.model.config
            held, cache = [], transformers.DynamicCache(config=config)
        for start in range(len(held), len(prefix), CHUNK):
            chunk = [prefix[start : start + CHUNK]]
            self.run(chunk, cache, logits_to_keep=1)
        self._caches[run] = prefix, cache
        return cache

    def _plainly(self, prefix: list[int], paths: Sequence[Path], run: str | None) -> Tensor:
        rows: dict[int, Tensor] = {}
        for leaf, indices in leaves(paths).items():
            logits = self.run([[*prefix, *leaf]], use_cache=False, logits_to_keep=len(leaf)).logits
            rows |= {index: logits[0, len(paths[index]) - len(leaf) - 1] for index in indices}
        return torch.stack([rows[index] for index in range(len(paths))])

    def _by_leaves(self, prefix: list[int], paths: Sequence[Path], run: str | None) -> Tensor:
        rows: dict[int, Tensor] = {}
        found = leaves(paths)
        ordered = sorted(found, key=len)
        for batch in (ordered[i : i + BATCH] for i in range(0, len(ordered), BATCH)):
            cache = copy.deepcopy(self._cache(prefix, run))
            cache.reorder_cache(torch.zeros(len(batch), dtype=torch.long))
            padded = [[*leaf, *[0] * (len(batch[-1]) - len(leaf))] for leaf in batch]
            logits = self.run(padded, cache).logits
            for leaf, own in zip(batch, logits, strict=True):
                rows |= {index: own[len(paths[index]) - 1] for index in found[leaf]}
        return torch.stack([rows[index] for index in range(len(paths))])

    def _by_mask(self, prefix: list[int], paths: Sequence[Path], run: str | None) -> Tensor:
        nodes = sorted({path[:end] for path in paths for end in range(1, len(path) + 1)})
        slots = {path: slot for slot, path in enumerate(nodes)}
        seen: list[list[int]] = []
        for slot, path in enumerate(nodes):
            seen.append([*(seen[slots[path[:-1]]] if path[:-1] else ()), slot])
        positions = [len(prefix) + len(path) - 1 for path in nodes]
        logits = self._masked(prefix, [path[-1] for path in nodes], positions, seen, run)
        return logits[[slots[path] for path in paths]]

    def _masked(
        self,
        prefix: list[int],
        tokens: list[int],
        positions: list[int],
        seen: list[list[int]],
        run: str | None,
    ) -> Tensor:
        visible = np.ones((len(tokens), len(prefix) + len(tokens)), bool)
        visible[:, len(prefix) :] = False
        for row, slots in zip(visible[:, len(prefix) :], seen, strict=True):
            row[slots] = True

        def additive(allowed: Any) -> Tensor:
            values = np.where(allowed, np.float32(0), np.finfo(np.float32).min)
            return torch.from_numpy(values).to(self.model.device)[None, None]

        mask = additive(visible)
        if window := getattr(self._config, "sliding_window", None):
            distances = np.subtract.outer(positions, [*range(len(prefix)), *positions])
            near = additive(visible & (distances < window))
            by_layer = {"full_attention": mask, "sliding_attention": near}
            mask = by_layer if getattr(self._config, "layer_types", None) else near
        cache = self._cache(prefix, run)
        position_ids = torch.tensor([positions], device=self.model.device)
        keywords = {"attention_mask": mask, "position_ids": position_ids}
        logits = self.run([tokens], cache, **keywords).logits[0]
        cache.crop(-len(tokens))
        return logits


def _scores(logits: Tensor) -> Scores:
    normalizers = logits.logsumexp(-1, keepdim=True)
    return Scores((logits - normalizers).cpu().numpy(), normalizers[:, 0].cpu().numpy())
