"""A paged cache for one batch."""

from collections.abc import Hashable, Sequence

import numpy as np
import torch
from torch import Tensor


class PagedCache:
    """Pages are shuffled and start as NaN, so that a read of a wrong slot is noticed."""

    def __init__(self, capacities: Sequence[int], page_size: int, device: torch.device) -> None:
        counts = -(-np.array(capacities) // page_size)
        self._pages, self.page_size = int(counts.sum()), page_size
        table = np.full((len(counts), counts.max()), -1, np.int32)
        used = np.arange(counts.max()) < counts[:, None]
        table[used] = np.random.default_rng(0).permutation(counts.sum())
        self.page_table = torch.from_numpy(table).to(device)
        self.layers: dict[Hashable, dict[str, Tensor]] = {}  # by the attention op's argument names

    def tensors(self) -> list[Tensor]:
        return [tensor for layer in self.layers.values() for tensor in layer.values()]

    def slots(self, prefix_len: Tensor, num_nodes: Tensor, width: int) -> Tensor:
        """[B * width]: each node's row among those of all pages. Padding goes to a spare page."""
        nodes = torch.arange(width, device=num_nodes.device)
        real = nodes < num_nodes[:, None]
        positions = (prefix_len[:, None] + nodes) * real
        pages = self.page_table.gather(1, positions // self.page_size).where(real, self._pages)
        return (pages.long() * self.page_size + positions % self.page_size).flatten()

    def write(self, layer: Hashable, slots: Tensor, rows: dict[str, Tensor]) -> dict[str, Tensor]:
        """Store [B, N, ...] rows, and return the layer's tensors. The first call allocates them."""
        if layer not in self.layers:
            self.layers[layer] = {
                name: each.new_full((self._pages + 1, self.page_size, *each.shape[2:]), torch.nan)
                for name, each in rows.items()
            }
        for name, each in rows.items():
            self.layers[layer][name].flatten(0, 1).index_copy_(0, slots, each.flatten(0, 1))
        return self.layers[layer]
