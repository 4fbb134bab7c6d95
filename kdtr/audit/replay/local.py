"""A plain transformers model as the target.

The truth is a root-to-leaf path, run as a causal sequence with no cache. Two faster ways are used
if they give the same numbers on the trace's longest text: a cache of the prefix that each leaf
copies, or one pass over the whole tree with a mask.
"""

import copy
import inspect
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from kdtr.audit.replay.noise import Flipping, RoundedCache, rounding
from kdtr.audit.replay.target import Floats, Path, Scores, as_tree, leaves, names_experts
from kdtr.audit.rounding import Precision
from kdtr.checkpoints import load_model
from kdtr.errors import InputError

CHUNK = 512  # tokens of a prefix in one pass
BATCH = 16  # leaves in one pass
SAME = 2.0**-13  # two ways agree if they differ by this share of the largest logit at most


def load(loader: Callable[..., Any], name: str, flag: str) -> Any:
    transformers.logging.disable_progress_bar()
    try:
        model = loader(name, torch.float32)
    except InputError as error:
        raise InputError(f"{flag} {error}") from None
    return model.to("cuda" if torch.cuda.is_available() else "cpu").requires_grad_(False)


class LocalModel:
    def __init__(self, name: str, longest: list[int]) -> None:
        model = load(load_model, name, "--model")
        self.model, self._config = model, model.config.get_text_config()
        self.vocabulary: int = model.get_input_embeddings().num_embeddings
        self.has_experts = names_experts(name for name, _ in model.named_parameters())
        self.linear_dtype = _linear_dtype(name)
        self._run: Hashable = None
        self._caches: dict[Hashable, tuple[list[int], Any]] = {}  # for each kind of run
        # transformers has renamed it, and its recurrent models had a name of their own.
        names = {"cache", "cache_params"} & set(inspect.signature(model.forward).parameters)
        self._cache_keyword = min(names, default="past_key_values")
        self._choose_way([token % self.vocabulary for token in longest[:-1] or longest])

    def exact(self, prefix: list[int], paths: Sequence[Path], wanted: set[int]) -> Scores:
        return _scores(self._way(prefix, paths))

    def rounded(
        self, prefix: list[int], paths: Sequence[Path], exact: Scores, precision: Precision
    ) -> Floats:
        with self.rounding(precision):
            return _scores(self._way(prefix, paths)).log_probs

    def flipped(
        self, prefix: list[int], paths: Sequence[Path], exact: Scores, precision: Precision
    ) -> Floats:
        if not self.has_experts:
            return exact.log_probs
        with Flipping(precision), self._run_as(("flipped", precision)):
            return _scores(self._way(prefix, paths)).log_probs

    @contextmanager
    def rounding(self, precision: Precision, *others: Any) -> Iterator[None]:
        """For this model, the `others`, and each `new_cache`."""
        with rounding(precision, self.model, *others), self._run_as(precision):
            yield

    @contextmanager
    def _run_as(self, run: Hashable) -> Iterator[None]:
        self._run = run
        try:
            yield
        finally:
            self._run = None

    @property
    def _cache_dtype(self) -> str | None:
        """That of a rounded run, if its cache has a type of its own."""
        run = self._run
        return run.kv_cache if isinstance(run, Precision) and run.kv_cache != run.dtype else None

    def new_cache(self, config: Any = None) -> Any:
        """With no config it keeps every row, also those that have left a window."""
        if self._cache_dtype:
            return RoundedCache(config, self._cache_dtype)
        return transformers.DynamicCache(config=config)

    def masked(
        self, prefix: list[int], tokens: list[int], positions: list[int], seen: list[list[int]]
    ) -> Scores:
        return _scores(self._masked(prefix, tokens, positions, seen))

    def _choose_way(self, text: list[int]) -> None:
        prefix, stem = text[:-6], tuple(text[-6:])
        others = tuple((token + 1) % self.vocabulary for token in stem)
        paths = [stem[:1] + others, stem + others[:1]]
        self._way = self._plainly
        try:
            truth = self._plainly(prefix, paths[1:])[0]
        except IndexError:
            raise InputError(f"--model takes no text of {len(text) + 1} tokens") from None
        for way in (self._by_mask, self._by_leaves, self._plainly):
            self._way, self.takes_masks = way, way == self._by_mask
            self._caches.clear()
            with suppress(Exception):  # models refuse a mask or a copied cache in many ways
                self._way(prefix[:-2], paths)
                if (self._way(prefix, paths)[1] - truth).abs().max() <= SAME * truth.abs().max():
                    break

    def run(self, tokens: list[list[int]], cache: Any = None, **keywords: Any) -> Any:
        if cache is None and self._cache_dtype:
            cache = self.new_cache(self._config)
        if cache is not None:
            keywords[self._cache_keyword] = cache
        ids = torch.tensor(tokens, device=self.model.device)
        return self.model(input_ids=ids, use_cache=cache is not None, **keywords)

    def _cache(self, prefix: list[int]) -> Any:
        held, cache = self._caches.pop(self._run, ([], None))
        if cache is None or prefix[: len(held)] != held:
            held, cache = [], self.new_cache(None if self.takes_masks else self._config)
        for start in range(len(held), len(prefix), CHUNK):
            chunk = [prefix[start : start + CHUNK]]
            self.run(chunk, cache, logits_to_keep=1)
        self._caches[self._run] = prefix, cache
        return cache

    def _plainly(self, prefix: list[int], paths: Sequence[Path]) -> Tensor:
        rows: dict[int, Tensor] = {}
        for leaf, indices in leaves(paths).items():
            logits = self.run([[*prefix, *leaf]], logits_to_keep=len(leaf)).logits
            rows |= {index: logits[0, len(paths[index]) - len(leaf) - 1] for index in indices}
        return torch.stack([rows[index] for index in range(len(paths))])

    def _by_leaves(self, prefix: list[int], paths: Sequence[Path]) -> Tensor:
        rows: dict[int, Tensor] = {}
        found = leaves(paths)
        ordered = sorted(found, key=len)
        for batch in (ordered[i : i + BATCH] for i in range(0, len(ordered), BATCH)):
            cache = copy.deepcopy(self._cache(prefix))
            cache.reorder_cache(torch.zeros(len(batch), dtype=torch.long))
            padded = [[*leaf, *[0] * (len(batch[-1]) - len(leaf))] for leaf in batch]
            logits = self.run(padded, cache).logits
            for leaf, own in zip(batch, logits, strict=True):
                rows |= {index: own[len(paths[index]) - 1] for index in found[leaf]}
        return torch.stack([rows[index] for index in range(len(paths))])

    def _by_mask(self, prefix: list[int], paths: Sequence[Path]) -> Tensor:
        tokens, positions, seen, read = as_tree(paths, len(prefix))
        return self._masked(prefix, tokens, positions, seen)[read]

    def _masked(
        self,
        prefix: list[int],
        tokens: list[int],
        positions: list[int],
        seen: list[list[int]],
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
        cache = self._cache(prefix)
        position_ids = torch.tensor([positions], device=self.model.device)
        keywords = {"attention_mask": mask, "position_ids": position_ids}
        logits = self.run([tokens], cache, **keywords).logits[0]
        cache.crop(-len(tokens))
        return logits


def _linear_dtype(name: str) -> str | None:
    """fp8, if the checkpoint asks an engine to quantize activations too. int8 is about as fine."""
    fields, _ = transformers.PreTrainedConfig.get_config_dict(name)
    schemes = [
        scheme
        for part in (fields, fields.get("text_config") or {})
        if (whole := part.get("quantization_config"))
        for scheme in (whole, *whole.get("config_groups", {}).values())
    ]
    asks = any(each.get("activation_scheme") or each.get("input_activations") for each in schemes)
    return "float8_e4m3fn" if asks else None


def _scores(logits: Tensor) -> Scores:
    normalizers = logits.logsumexp(-1, keepdim=True)
    return Scores((logits - normalizers).cpu().numpy(), normalizers[:, 0].cpu().numpy())
