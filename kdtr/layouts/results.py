"""What the layout functions return. B is the batch and N the node slots."""

from dataclasses import dataclass
from typing import Generic

from kdtr.results import Array


@dataclass(frozen=True)
class SglangTree(Generic[Array]):
    """All int64."""

    draft_token: Array  # [B * N], 0 in padding
    positions: Array  # [B * N] prefix length plus depth
    retrive_index: Array  # [B, N] b * N + i
    retrive_next_token: Array  # [B, N] the first child within the request, or -1
    retrive_next_sibling: Array  # [B, N] the next sibling within the request, or -1


@dataclass(frozen=True)
class SglangAccept(Generic[Array]):
    """All int32."""

    predicts: Array  # [B * N] the committed token that follows each node of the path, else 0
    accept_index: Array  # [B, width] b * N + i for the path's nodes, root first, then -1
    accept_token_num: Array  # [B] one less than the tokens committed


@dataclass(frozen=True)
class TrtllmTree(Generic[Array]):
    """All int32."""

    packed_mask: Array  # [B, N, W] the bits of `visibility`
    position_offsets: Array  # [B, N] depths


@dataclass(frozen=True)
class TransformersInputs(Generic[Array]):
    """Keyword arguments of a model's forward pass."""

    attention_mask: Array  # [B, 1, N, max_prefix + N], 0 or the type's lowest finite value
    position_ids: Array  # [B, N] int64


@dataclass(frozen=True)
class TreeMask(Generic[Array]):
    mask: Array  # N by N for each request


@dataclass(frozen=True)
class RaggedMask(Generic[Array]):
    mask: Array  # flat; the bytes from indptr[B] on are filler
    indptr: Array  # [B + 1] the byte at which each request starts
