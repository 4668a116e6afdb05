"""A call's lists of keys with the masks that cut them, as `sparse_attention` and its loss both take them."""

from typing import Self, Unpack

import jax.numpy as jnp
from jax import Array

from jaxops._core.args.record import Record, static
from jaxops._core.args.sparse import SparseAttentionArgs, SparseSpec
from jaxops._core.key_lists import KeyLists
from jaxops._ops.attention import attention_checks
from jaxops._ops.attention.derivative import Operands
from jaxops._ops.masks import MaskKeywords, Masks, as_array_masks, cuts_lists


class MaskedLists(Record):
    """Sparse attention's `KeyChoice`."""

    indices: Array
    masks: Masks | None
    """None if they hide nothing."""
    block_size: int = static()

    @classmethod
    def checked(
        cls,
        indices: object,
        block_size: object,
        q: Array,
        k: Array,
        causal: object,
        **given: Unpack[MaskKeywords],
    ) -> Self:
        slots, block_size = attention_checks.as_lists(indices, block_size, q, k.shape[2])
        masks = as_array_masks(q, k, cuts_lists(causal, block_size, on_pages=False, **given), **given)
        return cls(slots, masks if masks.causal or not masks.follows_from_lengths else None, block_size)

    @property
    def is_empty(self) -> bool:
        return self.indices.size == 0

    def spec(self, operands: Operands) -> SparseSpec:
        """That of one device's part of the call."""
        q, k, entries = operands.q, operands.k, self.indices.shape[-1]
        spec = SparseSpec.of(q, k, operands.v, operands.value_dim, entries, k.shape[2], operands.soft_cap)
        spec = spec.with_lists(self.block_size, self.indices.ndim == 4, self.masks is not None)
        return attention_checks.on_one_device(spec, q)

    def arguments(self, operands: Operands) -> SparseAttentionArgs:
        return SparseAttentionArgs(
            indices=attention_checks.check_indices(self.indices, operands.k.shape[1], self.block_size),
            key_range=self._key_range(operands.q, operands.k),
            block_size=self.block_size,
            **vars(operands),
        )

    def ranges(self, q: Array, k: Array) -> tuple[Array, Array]:
        return KeyLists(self.indices, self.block_size, self._key_range(q, k), k.shape[1]).spans()[1:]

    def _key_range(self, q: Array, k: Array) -> Array | None:
        return None if self.masks is None else jnp.stack(self.masks.ranges(q, k), -1)
