"""The device's side of the paged KV cache."""

from collections.abc import Sequence

import numpy as np
import torch

from infercore_torch.kernels import PAGE_SIZE
from infercore_torch.mixers import AttentionGroup, kv_parts
from infercore_torch.paged.pages import Owner, Pages
from infercore_torch.paged.transfers import upload


class PagePool:
    """The pages of layers that keep the same positions, and a table of each sequence's. Neither ever moves."""

    def __init__(
        self,
        groups: Sequence[AttentionGroup],
        count: int,
        table_shape: tuple[int, int],
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self.pages = Pages(count, max(group.kept or 0 for group in groups) or None)
        self.table = torch.zeros(table_shape, dtype=torch.int32, device=device)  # all page 0
        # No kernel reads a position before it is written.
        shapes = [
            (len(each.layers), count, kv_parts(each.spec), each.spec.kv_heads, PAGE_SIZE, each.spec.head_dim)
            for each in groups
        ]
        self._tensors = [torch.empty(shape, dtype=dtype, device=device) for shape in shapes]
        self.layers = {
            layer: (group, own)
            for group, tensor in zip(groups, self._tensors, strict=True)
            for layer, own in zip(group.layers, tensor.unbind(), strict=True)
        }

    def share_with(self, readers: Sequence[AttentionGroup]) -> None:
        """Give their layers the pages of their `kv_source`, if it is one of this pool's."""
        for group in readers:
            if (source := group.spec.kv_source) is not None and source in self.layers:
                self.layers |= dict.fromkeys(group.layers, (group, self.layers[source][1]))

    def views(self, owner: Owner, start: int, end: int) -> list[torch.Tensor]:
        return [tensor[:, page] for page in self.pages.between(owner, start, end) for tensor in self._tensors]

    def apply_changes(self) -> None:
        # Each is forgotten only once it is queued, so that a failure here costs other sequences nothing.
        copies, entries = self.pages.copies, self.pages.entries
        while copies:
            source, target = copies[0]
            for tensor in self._tensors:
                tensor[:, target].copy_(tensor[:, source])
            copies.popleft()
        if entries:
            width = self.table.shape[1]
            cells = np.array([slot * width + index for slot, index in entries], np.int64)
            pages = np.array(list(entries.values()), np.int32)
            self.table.view(-1).index_copy_(0, upload(cells, self.table.device), upload(pages, self.table.device))
            entries.clear()
