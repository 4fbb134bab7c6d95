"""Attention as kernels compute it, in float32 tiles and splits: sound, or with one named bug.

It shares no code with the reference.
"""

from dataclasses import dataclass, replace

import numpy as np

F32 = np.float32
LOG2_E, LN_2 = F32(np.log2(np.e)), F32(np.log(2))


@dataclass(frozen=True)
class Variant:
    tile: int = 64
    splits: int = 1
    exp2: bool = False  # with log2(e) folded into the scale
    round_weights: bool = False  # to the inputs' type, on their way to the values
    round_normaliser: bool = False  # it is summed from those rounded weights
    round_partials: bool = False
    truncate: bool = False  # sums of products, as tensor cores do
    bug: str = ""
    flip: tuple[int, int] | None = None  # a node, and the position that it wrongly sees or hides

    def __call__(self, q, page_table, prefix_len, visibility, num_nodes, scale, **rest):
        if "kv_cache" in rest:
            k_cache = rest["kv_cache"][:, :, None]
            v_cache = k_cache[..., : rest["v_dim"]]
        else:
            k_cache, v_cache = rest["k_cache"], rest["v_cache"]
        heads, (_, page_size, kv_heads, v_dim) = q.shape[2], v_cache.shape
        size = v_dim if self.bug == "rope dropped" else q.shape[3]
        scale = F32(size**-0.5 if self.bug == "scale assumed" else scale)
        kv_head = np.arange(heads) // (heads // kv_heads)
        if self.bug == "KV heads interleaved":
            kv_head = np.arange(heads) % kv_heads
        output = np.zeros((*q.shape[:3], v_dim), q.dtype)
        lse = np.full(q.shape[:3], -np.inf, F32)
        for b in np.flatnonzero(num_nodes):
            nodes = int(num_nodes[b])
            tree = self._tree(visibility, b, nodes, int(prefix_len[b]))
            at, seen = self._seen(tree, int(prefix_len[b]), rest.get("window"), page_size)
            pages = at // page_size
            if self.bug != "page table ignored":
                pages = page_table[b, pages]
            # Wrapped, so that a bug reads the wrong page where a kernel might fault.
            slots = pages % len(k_cache), at % page_size
            k, v = (c[slots][:, kv_head].swapaxes(0, 1).astype(F32) for c in (k_cache, v_cache))
            queries = q[b, :nodes].swapaxes(0, 1).astype(F32)
            with np.errstate(all="ignore"):
                dots = self._product(0, queries[..., :size], k[..., :size].swapaxes(1, 2))
                o, sums = self._attend(dots, scale, seen, v, q.dtype)
            output[b, :nodes], lse[b, :nodes] = o.swapaxes(0, 1), sums[..., 0].T
        return {"output": output, "lse": lse}

    def _tree(self, visibility, b, nodes, prefix):
        _, slots, words = visibility.shape
        i, j = np.ogrid[:nodes, :nodes]
        request = 0 if self.bug == "first request's mask" else b
        stride = -(-nodes // 32) if self.bug == "row stride from num_nodes" else words
        start = request * slots * words * (8 if self.bug == "bit offset read as bytes" else 1)
        word = 0 if self.bug == "one mask word" else j // 32
        tree = visibility.ravel().take(start + i * stride + word, mode="wrap") >> j % 32 & 1 == 1
        if self.bug.startswith("causal") and nodes <= int(self.bug.split()[-1]):
            return j <= i
        if self.bug == "tiles below the diagonal unmasked":
            return tree | ((prefix + j) // self.tile < (prefix + i) // self.tile)
        return tree & (j <= i) if self.bug == "lower triangle only" else tree

    def _seen(self, tree, prefix, window, page_size):
        """The logical positions that are read, and which of them each node sees."""
        nodes, window = len(tree), window or 2**40
        depth = np.maximum(tree.sum(axis=1) - 1, 0)
        if self.bug == "window follows the slot":
            depth = np.arange(nodes)
        first, end = max(prefix - window + 1, 0), prefix + nodes
        if self.bug == "reads before the window":
            first -= first % page_size
        if self.bug == "reads the last page whole":
            end += -end % page_size
        at = np.arange(first, end)
        node = np.clip(at - prefix, 0, nodes - 1)
        position = np.where(at < prefix, at, prefix + depth[node])
        edge = prefix + depth[:, None] - window
        if self.bug == "one window edge":
            edge = prefix - window
        edge -= self.bug == "window one too wide"
        inside = (position > edge) | (at >= prefix) & (self.bug == "window on the prefix only")
        seen = ((at < prefix) | tree[:, node]) & inside & (at < prefix + nodes)
        if self.flip and self.flip[0] < nodes:
            seen[self.flip[0]] ^= at == self.flip[1]
        if self.bug == "part-filled prefix tile lost":
            seen &= (at < prefix - prefix % self.tile) | (at >= prefix) | (prefix < self.tile)
        return at, seen

    def _attend(self, dots, scale, seen, v, dtype):
        if self.bug == "scores in the inputs' type":
            dots = dots.astype(dtype).astype(F32)
        scores = dots * (scale * LOG2_E if self.exp2 else scale)
        if self.bug == "scale after the mask":
            scores = np.where(seen, dots, -np.inf) * scale
        else:
            scores = np.where(seen, scores, scores - 1e4 if self.bug == "finite mask" else -np.inf)
        tiles = np.arange(0, scores.shape[-1], self.tile)
        shares = np.array_split(tiles, min(self.splits, len(tiles)))
        parts = [self._split(scores, v, starts, dtype) for starts in shares]
        if len(parts) == 1:
            return parts[0]
        outputs, lses = map(np.stack, zip(*parts, strict=True))
        if self.round_partials:
            outputs = outputs.astype(dtype).astype(F32)
        top = _finite(lses.max(axis=0))
        weights = (np.exp2 if self.bug == "base-2 merge" else np.exp)(lses - top)
        total = weights.sum(axis=0)
        return (outputs * weights).sum(axis=0) / np.where(total, total, 1), top + np.log(total)

    def _split(self, scores, v, starts, dtype):
        exp = np.exp2 if self.exp2 else np.exp
        top, total, acc = F32(0 if self.bug == "maximum starts at 0" else -np.inf), F32(0), F32(0)
        for start in starts:
            tile = scores[..., start : start + self.tile]
            new = np.maximum(top, tile.max(axis=-1, keepdims=True))
            if self.bug == "no maximum":
                new = np.zeros_like(new)
            rescale, weights = exp(top - _finite(new)), exp(tile - _finite(new))
            rounded = weights.astype(dtype).astype(F32) if self.round_weights else weights
            summed = (rounded if self.round_normaliser else weights).sum(axis=-1, keepdims=True)
            top, total = new, total * rescale + summed
            acc = acc if self.bug == "output not rescaled" else acc * rescale
            acc = self._product(acc, rounded, v[:, start : start + self.tile])
        lse = (top + np.log2(total)) * LN_2 if self.exp2 else top + np.log(total)
        if self.bug == "base-2 lse":
            lse *= LOG2_E
        return acc / (total if self.bug == "0 / 0" else np.where(total, total, 1)), lse

    def _product(self, acc, a, b):
        if not self.truncate:
            return acc + a @ b
        for k in range(0, a.shape[-1], 8):
            exact = acc + a[..., k : k + 8].astype(np.float64) @ b[:, k : k + 8]
            acc = (exact.view(np.int64) & -(2**29)).view(np.float64).astype(F32)
        return acc


def _finite(top):
    return np.where(top == -np.inf, F32(0), top)


TENSOR_CORES = Variant(
    32, 5, exp2=True, round_weights=True, round_normaliser=True, round_partials=True, truncate=True
)
SOUND = {
    "float32 sums": Variant(tile=2**20),
    "online softmax": Variant(tile=5),
    "rounded probabilities": Variant(round_weights=True),
    "rounded normaliser": Variant(round_weights=True, round_normaliser=True),
    "split KV": Variant(tile=16, splits=7),
    "rounded partial outputs": Variant(tile=16, splits=7, round_partials=True),
    "exp2": Variant(exp2=True),
    "tensor cores": TENSOR_CORES,
}

_EITHER = (
    *(f"causal up to {nodes}" for nodes in (3, 16, 1025)),
    "one mask word",
    "first request's mask",
    "row stride from num_nodes",
    "bit offset read as bytes",
    "tiles below the diagonal unmasked",
    "lower triangle only",
    "finite mask",
    "scale after the mask",
    "scale assumed",
    "page table ignored",
    "reads the last page whole",
    "part-filled prefix tile lost",
    "base-2 merge",
    "base-2 lse",
    "no maximum",
    "maximum starts at 0",
    "output not rescaled",
    "scores in the inputs' type",
    "0 / 0",
)
BUGS = {
    "verify_attn_mla": (*_EITHER, "rope dropped"),
    "verify_attn_gqa": (
        *_EITHER,
        "KV heads interleaved",
        "window follows the slot",
        "one window edge",
        "window one too wide",
        "window on the prefix only",
        "reads before the window",
    ),
}


def buggy(bug, tile=64):
    return replace(Variant(tile, splits=2), bug=bug)
