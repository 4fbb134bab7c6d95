"""The packed form of a visibility mask: column j is bit j % 32 of word j // 32."""

import numpy as np
from numpy.typing import NDArray


def mask_words(nodes: int) -> int:
    """W: the 32-bit words in one row of a packed mask over `nodes` nodes."""
    return -(-nodes // 32)


def pack_mask(visible: NDArray[np.bool_]) -> NDArray[np.uint32]:
    """[..., N] booleans to [..., W] words."""
    packed = np.packbits(visible, axis=-1, bitorder="little")
    whole_words = np.zeros((*visible.shape[:-1], 4 * mask_words(visible.shape[-1])), np.uint8)
    whole_words[..., : packed.shape[-1]] = packed
    return whole_words.view("<u4")


def unpack_mask(words: NDArray[np.uint32], nodes: int) -> NDArray[np.bool_]:
    """[..., W] words to [..., nodes] booleans."""
    as_bytes = np.ascontiguousarray(words, "<u4").view(np.uint8)
    return np.unpackbits(as_bytes, axis=-1, count=nodes, bitorder="little").view(np.bool_)
