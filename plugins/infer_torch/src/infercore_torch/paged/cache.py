"""The paged KV cache on the device."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from infercore import Row
from infercore.contract import Array
from infercore_torch.attentions import Attention
from infercore_torch.decoder import Attend
from infercore_torch.kernels import PAGE_SIZE, Kernels, Layout
from infercore_torch.paged.pages import Pages
from infercore_torch.paged.transfers import upload


class PagedCache:
    """A pool of pages for each layer, and a table of each sequence's pages. Neither ever moves."""

    def __init__(
        self,
        attentions: Sequence[Attention],
        pages: int,
        table_shape: tuple[int, int],
        kernels: Kernels,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self._attentions, self._kernels = attentions, kernels
        spec, layers = attentions[0].spec, len(attentions)
        # No kernel reads a position before it is written.
        self._pool = torch.empty(layers, pages, 2, spec.kv_heads, PAGE_SIZE, spec.head_dim, dtype=dtype, device=device)
        self._layers = self._pool.unbind()
        self.table = torch.zeros(table_shape, dtype=torch.int32, device=device)  # all page 0
        self.pages = Pages(pages, len(self.table) - 1)

    def place(self, rows: Sequence[Row], tokens: Array | int) -> Array:
        """Make room for the rows, and return their `Layout.places`."""
        slots = [self.pages.reserve(row.sequence_id, row.start, row.start + row.length) for row in rows]
        self._apply_changes()
        positions = [position for row in rows for position in range(row.start, row.start + row.length)]
        places = np.empty((len(positions), 3), np.int32)
        places[:, 0], places[:, 1], places[:, 2] = tokens, positions, np.repeat(slots, [row.length for row in rows])
        return places

    def attention(self, layout: Layout) -> Attend:
        def attend(layer: int, qkv: Tensor) -> Tensor:
            own = self._attentions[layer]
            self._kernels.rotate_and_store(qkv, self._layers[layer], layout, own.rotary, own.spec)
            return self._kernels.attend(qkv, self._layers[layer], layout, own.spec)

        return attend

    def _apply_changes(self) -> None:
        # Each is forgotten only once it is queued, so that a failure here costs other sequences nothing.
        copies, entries = self.pages.copies, self.pages.entries
        while copies:
            source, target = copies[0]
            self._pool[:, target].copy_(self._pool[:, source])
            copies.popleft()
        if entries:
            width = self.table.shape[1]
            cells = np.array([slot * width + index for slot, index in entries], np.int64)
            pages = np.array(list(entries.values()), np.int32)
            self.table.view(-1).index_copy_(0, upload(cells, self.table.device), upload(pages, self.table.device))
            entries.clear()
