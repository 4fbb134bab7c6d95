"""A checked view of a tree result, in which only `num_nodes` decides what is padding."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kdtr.arguments import INT32_MAX, MAX_REFERENCE_BUDGET, integer, mask_words
from kdtr.errors import InputError
from kdtr.layouts.formats import fields
from kdtr.reference.inputs import Arguments, refuse
from kdtr.reference.masks import unpack_mask


class Trees:
    def __init__(self, tree: object, *names: str) -> None:
        """`names` are the fields that will be read. The first gives B and N."""
        self._arrays = fields("tree", tree, *names, "num_nodes")
        self._arguments = Arguments()
        axes = "B N W" if names[0] == "visibility" else "B N"
        shape = self._arguments.shaped(names[0], self._arrays[names[0]], axes).shape
        self.batch = shape[0]
        self.slots = integer("the node count N", shape[1], 1, MAX_REFERENCE_BUDGET + 1)
        self._arguments.sizes["W"] = mask_words(self.slots)
        counts = self._arguments.counts("num_nodes", self._arrays["num_nodes"], "B", self.slots)
        self._counts = counts[:, None]
        self._real = np.arange(self.slots) < self._counts

    def values(self, name: str, padding: int = 0) -> NDArray[np.int64]:
        values = self._arguments.integers(name, self._arrays[name], "B N")
        return np.where(self._real, values, padding).astype(np.int64, order="C")

    def links(self, name: str) -> NDArray[np.int64]:
        links = self.values(name, -1)
        refuse(name, links, (links < -1) | (links >= self.slots), "it must be a slot or -1")
        return np.where(links < self._counts, links, -1)

    def prefixes(self, prefix_len: ArrayLike, most: int = INT32_MAX) -> NDArray[np.int64]:
        return self._arguments.counts("prefix_len", prefix_len, "B", most).astype(np.int64)

    def visible(self) -> NDArray[np.bool_]:
        """[B, N, N]. No row is empty, since a softmax over nothing is NaN."""
        words = self._arguments.shaped("visibility", self._arrays["visibility"], "B N W")
        if words.dtype not in (np.uint32, np.int32):
            raise InputError(f"visibility has type {words.dtype}, but should be uint32 or int32")
        given = unpack_mask(words.astype(np.uint32), self.slots)
        return given & self._real[:, :, None] & self._real[:, None] | np.eye(self.slots, dtype=bool)
