"""`KVCache`: one buffer of `max_len` tokens per sequence, for every layer, as one immutable pytree."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxops._caches import storage
from jaxops._caches.cache import Cache
from jaxops._caches.groups import Group
from jaxops._caches.step import Step
from jaxops._caches.storage import LayerSizes
from jaxops._dispatch.export import serializable


@serializable
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class KVCache(Cache):
    """The keys and values of `B` sequences, each in a buffer of its own. Make one with `create`.

    A step is one `extend`, then a `write` and an `attend` for each layer, as in a `PagedKVCache`, and it
    fails sequences in the same way. Only that class has window layers, further pools, states, `select`,
    prefixes and counts of pages. Here `fork` and `reorder` copy the buffers.
    """

    @classmethod
    def create(
        cls,
        *,
        layers: int,
        sequences: int,
        max_len: int,
        kv_heads: LayerSizes,
        head_dim: LayerSizes,
        dtype: DTypeLike = jnp.bfloat16,
        k_scale: ArrayLike | None = None,
        v_scale: ArrayLike | None = None,
        scale_block: int | None = None,
        wide_channels: int = 0,
        v_head_dim: LayerSizes | None = None,
        latent: bool = False,
    ) -> Self:
        """Makes an empty cache, laid out for the default device.

        Args:
            layers: The model's layers.
            sequences: `B`, how many sequences the cache holds.
            max_len: The tokens that each sequence has room for.
            kv_heads: `G`, the heads of keys and of values. This and the heads' sizes may each have one entry
                for each layer. A layer with 0 heads stores nothing.
            head_dim: `D`, the size of a key's head.
            dtype: The stored type: float32, bfloat16, float16 or fp8, or with `scale_block` int8 or fp8.
            k_scale: For fp8, a scalar, `[G]` or `[layers, G]` above 0. A key is stored as `real / k_scale`.
            v_scale: The same for values.
            scale_block: With `n`, each `n` channels of each token and head have a float32 scale, which
                `write` finds, in place of those two. A block that holds an infinity or a NaN is NaN as a
                whole.
            wide_channels: With `scale_block`, how many last channels of each stored key and value stay
                bfloat16. `scale_block` must divide the others.
            v_head_dim: The size of a value's head, by default `head_dim`.
            latent: Whether the values are the keys' first `v_head_dim` channels, and so are not stored.
        """
        storage.check_sizes(layers=layers, sequences=sequences, max_len=max_len)
        scaling = storage.as_scaling(scale_block, wide_channels, k_scale, v_scale)
        rows = storage.as_rows(layers, dtype, kv_heads, head_dim, v_head_dim, latent, scaling)
        group = Group(storage.stores_of(rows, sequences, max_len, contiguous=True), table=None)
        step = Step.empty(sequences, max_len, keeps_dropped=True)
        return cls(storage.empty_state(step, [group], (None,) * layers, k_scale, v_scale))

    @property
    def dropped(self) -> Array:
        """bool `[B]`: whether a sequence was refused, and so a write dropped, since it was last freed."""
        assert self._state.step.dropped is not None
        return self._state.step.dropped
