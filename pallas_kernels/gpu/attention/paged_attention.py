"""Paged attention on a GPU: decode, chunked prefill and mixed batches, on the loops of `flash/ranges`.

Reading the pages bounds decode, and the tensor cores bound prefill. The page table follows PagedAttention
(arXiv:2309.06180), and latent pages DeepSeek-V2 (arXiv:2405.04434).
"""

from jax import Array

from jaxops._core.args.attention import PagedAttentionArgs, PagedAttentionSpec
from jaxops._core.pool import copy_drawback
from jaxops._core.target import Support, Target
from jaxops.pallas_kernels.gpu.flash.ranges.attend import PagedKeys, Shapes, attend, refusal
from jaxops.pallas_kernels.gpu.flash.ranges.grid import readable
from jaxops.pallas_kernels.gpu.flash.ranges.tree import Tree
from jaxops.pallas_kernels.gpu.lib.scaled_table import scaling_refusal


def support(spec: PagedAttentionSpec, target: Target) -> Support:
    shapes = Shapes(spec.q_dtype, spec.layouts, spec.value_dim, spec.has_tree)
    drawbacks = (copy_drawback(layout, readable(layout)) for layout in spec.layouts)
    refused = scaling_refusal(spec.layouts) or refusal(shapes, spec.pool_heads, target)
    return Support(refused, next(filter(None, drawbacks), None))


def paged_attention(args: PagedAttentionArgs, target: Target) -> tuple[Array, Array]:
    pools = [pool for pool in (args.k, args.v) if pool is not None]
    return attend(
        args.q,
        PagedKeys(
            pools, args.page_table, args.layer, args.logit_scale, args.v_scale, (args.k_scales, args.v_scales)
        ),
        args.start,
        args.end,
        target,
        sinks=args.sinks,
        value_dim=args.value_dim,
        soft_cap=args.soft_cap,
        drafts=None if args.tree_mask is None else Tree(args.tree_mask, args.step_starts),
    )
