"""Range attention's forward pass on a GPU, on the loops of `flash/ranges`.

A sequence's keys become one page for each head. That copy also clears the keys that no query sees, since a
masked weight of 0 would not remove a NaN from a product. The tensor cores bound the pass.
"""

import jax.numpy as jnp
from jax import Array

from jaxops._core.args.indexer import seen_keys
from jaxops._core.args.range_attention import RangeAttentionArgs, RangeSpec
from jaxops._core.pool import PageLayout, Pool
from jaxops._core.sizes import round_up
from jaxops._core.target import Support, Target
from jaxops.pallas_kernels.gpu.flash.ranges.attend import PagedKeys, Shapes, attend, refusal
from jaxops.pallas_kernels.gpu.flash.ranges.grid import readable


def _page(dtype: jnp.dtype, keys: int, dim: int) -> PageLayout:
    return readable(PageLayout.plain(dtype, round_up(keys, 128), dim))


def support(spec: RangeSpec, target: Target) -> Support:
    stored = ((spec.k_dtype, spec.dim), (spec.v_dtype, spec.value_dim))
    layouts = tuple(_page(dtype, spec.keys, dim) for dtype, dim in stored if dtype is not None)
    return Support(refusal(Shapes(spec.q_dtype, layouts, spec.value_dim), spec.groups, target))


def range_attention(args: RangeAttentionArgs, target: Target) -> tuple[Array, Array]:
    batch, num_keys, groups, _ = args.k.shape
    seen = seen_keys(args.start, args.end, num_keys)[:, :, None, None]

    def as_pool(x: Array) -> Pool:
        layout = _page(x.dtype, num_keys, x.shape[3])
        return Pool(layout.encode_pages(jnp.where(seen, x, jnp.zeros_like(x)).swapaxes(1, 2))[None], layout)

    keys = PagedKeys(
        pools=[as_pool(x) for x in (args.k, args.v) if x is not None],
        page_table=jnp.arange(batch, dtype=jnp.int32)[:, None],
        layer=jnp.int32(0),
        logit_scale=jnp.full(groups, args.scale, jnp.float32),
        v_scale=jnp.ones(groups, jnp.float32),
    )
    # Training has queries enough to fill the GPU.
    return attend(
        args.q,
        keys,
        args.start,
        args.end,
        target,
        sinks=args.sinks,
        value_dim=args.value_dim,
        soft_cap=args.soft_cap,
        may_split=False,
    )
