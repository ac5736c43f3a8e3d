"""A KV cache that is written in place. transformers' dynamic cache copies all keys and values at every step."""

from torch import Tensor
from torch.nn import functional as F

from vlm_encoder.ops.attention import compute_attention


class KVCache:
    """An attention backend: the LM passes it each layer's queries, keys and values in order."""

    def __init__(self, row_count: int) -> None:
        self.row_count = row_count
        self.capacity = 0  # slots per row; layers grow to it on their next use
        self.layers: list[list[Tensor]] = []  # keys and values: [rows, heads, slots, head_dim]

    def begin_pass(self, rows: slice, slots: Tensor, mask: Tensor) -> None:
        """The next pass writes `slots` of `rows`, and attends by mask [rows or 1, tokens, leading slots].

        A pass over a single row is broadcast to all of `rows`.
        """
        self._rows, self._slots, self._mask, self._layer_index = rows, slots, mask[:, None], 0

    def select_rows(self, row_indices: Tensor) -> None:
        self.row_count = len(row_indices)
        for layer in self.layers:
            layer[:] = [cached.index_select(0, row_indices) for cached in layer]

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, softcap: float | None) -> Tensor:
        if self._layer_index == len(self.layers):
            shapes = [(self.row_count, x.shape[1], self.capacity, x.shape[3]) for x in (key, value)]
            self.layers.append([value.new_zeros(shape) for shape in shapes])
        layer = self.layers[self._layer_index]
        self._layer_index += 1
        if layer[0].shape[2] < self.capacity:
            layer[:] = [F.pad(cached, (0, 0, 0, self.capacity - cached.shape[2])) for cached in layer]
        for cached, new in zip(layer, (key, value), strict=True):
            cached[self._rows, :, self._slots] = new.to(cached.dtype)
        keys, values = (cached[self._rows][: len(query), :, : self._mask.shape[-1]] for cached in layer)
        output = compute_attention(query.to(value.dtype), keys, values, self._mask, scale=scale, softcap=softcap)
        return output.transpose(1, 2)
