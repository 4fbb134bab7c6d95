"""What the ops return. `Array` is a numpy array from the references, a device array from the GPU.

B is the batch, N = budget + 1 the node slots and W = ceil(N / 32). Integers are int32.
"""

from dataclasses import dataclass
from typing import Generic, TypeVar

Array = TypeVar("Array")


@dataclass(frozen=True)
class Tree(Generic[Array]):
    """A batch of draft trees. Node 0 is the root; slots from `num_nodes` on are padding."""

    num_nodes: Array  # [B], root included
    tokens: Array  # [B, N], padded with pad_token
    parents: Array  # [B, N], -1 for the root and padding
    depths: Array  # [B, N], 0 for the root and padding
    scores: Array  # [B, N] float64, 0 for the root, padded with -inf
    next_token: Array  # [B, N], the first child or -1
    next_sibling: Array  # [B, N], the next sibling in ascending order or -1
    visibility: Array  # [B, N, W] uint32, bit j of row i: j is i or one of its ancestors


@dataclass(frozen=True)
class Acceptance(Generic[Array]):
    """The path that the target model agrees with, and the tokens to commit."""

    accepted_path: Array  # [B, N] node indices, root first, then -1
    accept_len: Array  # [B] nodes on that path, root included
    proposed: Array  # [B, N] accepted drafts then the bonus token, cut to commit_len, then -1
    commit_len: Array  # [B] accept_len, cut after the first stop token and at max_commit


@dataclass(frozen=True)
class Step(Acceptance[Array], Tree[Array]):
    """A tree and the walk over it."""


@dataclass(frozen=True)
class Attention(Generic[Array]):
    """Each node's attention over the prefix and the nodes that it may see."""

    output: Array  # [B, N, H, value size] in q's type, 0 in padding rows
    lse: Array  # [B, N, H] float32, the natural log of the softmax's sum; -inf in padding rows


@dataclass(frozen=True)
class TopK(Generic[Array]):
    """A draft table: each row's best tokens, best first."""

    top_log_probs: Array  # [B, D, k] float32
    top_token_ids: Array  # [B, D, k]


@dataclass(frozen=True)
class Pick(Generic[Array]):
    target_predict: Array  # [B, N] the target's token after each node, -1 in padding rows


@dataclass(frozen=True)
class Compacted(Generic[Array]):
    cache: Array  # the argument itself, changed in place


@dataclass(frozen=True)
class LayerOutput(Generic[Array]):
    """A recurrent layer's output at each node."""

    output: Array  # [B, N, C] or [B, N, HV, CV] in the inputs' type, 0 in padding rows


@dataclass(frozen=True)
class ConvState(Generic[Array]):
    conv_state: Array  # the argument itself, changed in place


@dataclass(frozen=True)
class DeltaState(Generic[Array]):
    state: Array  # the argument itself, changed in place


@dataclass(frozen=True)
class Draft(TopK[Array], Tree[Array]):
    """What the target model's pass needs, and the table that it came from."""

    positions: Array  # [B, N] prefix length plus depth


@dataclass(frozen=True)
class Commit(Pick[Array], Acceptance[Array]):
    """What a step added, and where the next one starts."""

    prefix_len: Array  # [B] grown by commit_len
    root_token: Array  # [B] the last committed token
