"""A layout's tree, in which only `num_nodes` decides what is padding."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kdtr.spec import HostCall, OpSpec
from kdtr.spec.layouts import from_result
from kdtr.spec.masks import unpack_mask
from kdtr.spec.values import refuse


class Trees(HostCall):
    def __init__(self, spec: OpSpec, arguments: Mapping[str, Any]) -> None:
        super().__init__(spec, from_result(spec, "tree", arguments))
        self.slots = self.sizes["N"]
        self._counts = self["num_nodes"][:, None]
        self._real = np.arange(self.slots) < self._counts

    def padded(self, name: str, padding: int = 0) -> NDArray[np.int64]:
        return np.where(self._real, self[name], padding).astype(np.int64, order="C")

    def links(self, name: str) -> NDArray[np.int64]:
        links = self.padded(name, -1)
        refuse(name, links, (links < -1) | (links >= self.slots), "it must be a slot or -1")
        return np.where(links < self._counts, links, -1)

    def positions(self) -> NDArray[np.int64]:
        return np.asarray(self["prefix_len"][:, None] + self.padded("depths"))

    def visible(self) -> NDArray[np.bool_]:
        """[B, N, N]. No row is empty, since a softmax over nothing is NaN."""
        given = unpack_mask(self["visibility"], self.slots)
        given &= self._real[:, :, None] & self._real[:, None]
        return given | np.eye(self.slots, dtype=bool)
