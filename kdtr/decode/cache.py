"""A paged cache for one batch."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


class Slots(NamedTuple):
    """Where the real nodes of a pass are in its batch, and where they go in the cache."""

    nodes: tuple[Tensor, Tensor]  # request and node
    places: tuple[Tensor, Tensor]  # page and row


class PagedCache:
    """Pages are shuffled and start as NaN, so that a read of a wrong slot is noticed."""

    def __init__(self, capacities: Sequence[int], page_size: int, device: torch.device) -> None:
        counts = -(-np.array(capacities) // page_size)
        self._pages, self.page_size = int(counts.sum()), page_size
        table = np.full((len(counts), counts.max()), -1, np.int32)
        used = np.arange(counts.max()) < counts[:, None]
        table[used] = np.random.default_rng(0).permutation(counts.sum())
        self.page_table = torch.from_numpy(table).to(device)
        self.layers: dict[int, dict[str, Tensor]] = {}  # by the attention op's argument names

    def tensors(self) -> list[Tensor]:
        return [tensor for layer in self.layers.values() for tensor in layer.values()]

    def slots(self, prefix_len: Tensor, num_nodes: Tensor, width: int) -> Slots:
        real = torch.arange(width, device=num_nodes.device) < num_nodes[:, None]
        requests, nodes = real.nonzero(as_tuple=True)
        positions = prefix_len[requests] + nodes
        pages = self.page_table[requests, positions // self.page_size].long()
        return Slots((requests, nodes), (pages, positions % self.page_size))

    def write(self, layer: int, slots: Slots, rows: dict[str, Tensor]) -> dict[str, Tensor]:
        """Store [B, N, ...] rows, and return the layer's tensors. The first call allocates them."""
        if layer not in self.layers:
            self.layers[layer] = {
                name: each.new_full((self._pages, self.page_size, *each.shape[2:]), torch.nan)
                for name, each in rows.items()
            }
        for name, each in rows.items():
            self.layers[layer][name][slots.places] = each[slots.nodes]
        return self.layers[layer]
