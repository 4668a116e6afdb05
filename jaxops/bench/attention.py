"""The cases of `paged_attention`, with the plain baseline and the peers."""

import functools
import importlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

import jaxops
from jaxops.bench.case import (
    Builder,
    Case,
    Contender,
    jitted,
    multiplied_as,
    normal,
    ours,
    reference,
    shuffled_table,
)

HEADS, KV_HEADS, HEAD_DIM, PAGE_SIZE = 32, 8, 128, 64


def attention(
    batch: int,
    queries: int,
    length: int,
    capacity: int = 0,
    dtype: DTypeLike = jnp.bfloat16,
    fp8: bool = False,
) -> Case:
    """`length` live tokens in each sequence, in a table that has room for `capacity`."""
    capacity, kv_dtype = capacity or length, jnp.dtype(jnp.float8_e4m3fn if fp8 else dtype)
    table, lengths = shuffled_table(batch, capacity // PAGE_SIZE), jnp.full(batch, length, jnp.int32)
    k, v = (normal((table.size, KV_HEADS, PAGE_SIZE, HEAD_DIM), kv_dtype) for _ in "kv")
    args = (normal((batch, queries, HEADS, HEAD_DIM), dtype), k, v, table, lengths)

    contenders = ours(jaxops.paged_attention, *args)
    contenders["jnp gather, attend"] = functools.partial(jitted, _gather_then_attend, *args)
    if not fp8:
        contenders |= _peers(*args)
    pairs = batch * (queries * length - queries * (queries - 1) // 2)
    return Case(
        sizes=f"{batch} x {queries} queries, {length} of {capacity} tokens, 32/8 heads, D 128, {kv_dtype}",
        expected=reference(jaxops.paged_attention, *args),
        contenders=contenders,
        tolerance=1e-2,
        bytes=2 * batch * length * KV_HEADS * HEAD_DIM * kv_dtype.itemsize if queries == 1 else 0,
        flops=4 * pairs * HEADS * HEAD_DIM if queries > 1 else 0,
    )


def _gather_then_attend(q: Array, k_pages: Array, v_pages: Array, table: Array, lengths: Array) -> Array:
    batch, queries = q.shape[:2]
    q = multiplied_as(q)
    k, v = (
        x[table].swapaxes(1, 2).reshape(batch, KV_HEADS, -1, HEAD_DIM).astype(q.dtype)
        for x in (k_pages, v_pages)
    )
    grouped = q.reshape(batch, queries, KV_HEADS, -1, HEAD_DIM)
    logits = jnp.einsum("btgrd,bgsd->bgtrs", grouped, k, preferred_element_type=jnp.float32) * HEAD_DIM**-0.5
    position = lengths[:, None] - queries + jnp.arange(queries)[None]
    visible = jnp.arange(k.shape[2])[None, None] <= position[..., None]
    weights = jax.nn.softmax(jnp.where(visible[:, None, :, None], logits, -jnp.inf)).astype(q.dtype)
    out = jnp.einsum("bgtrs,bgsd->btgrd", weights, v, preferred_element_type=jnp.float32)
    return out.astype(q.dtype).reshape(q.shape)


def _peers(q: Array, k: Array, v: Array, table: Array, lengths: Array) -> dict[str, Builder]:
    """Each gets its inputs in its own layout beforehand. The unpaged ones get only the live tokens."""
    length, decode, platform = int(lengths[0]), q.shape[1] == 1, jax.default_backend()

    def unpaged(pages: Array, layout: Any = "BSGD") -> Array:
        return jaxops.paged_cache_load(
            pages, table, lengths, max_len=length, layout=layout, implementation="xla"
        )

    def jax_paged(module: str, *rest: Array, **options: Any) -> Contender:
        kernel = importlib.import_module(
            f"jax.experimental.pallas.ops.{module}.paged_attention"
        ).paged_attention
        args = (q[:, 0] * HEAD_DIM**-0.5, k.swapaxes(0, 1), v.swapaxes(0, 1), *rest)
        return jitted(functools.partial(kernel, **options), *args, as_result=lambda out: out[:, None])

    def cudnn() -> Contender:
        attend = functools.partial(jax.nn.dot_product_attention, is_causal=not decode, implementation="cudnn")
        return jitted(attend, q, unpaged(k), unpaged(v))

    def torch_sdpa() -> Contender:
        torch: Any = importlib.import_module("torch")
        device, dtype = "cuda" if platform == "gpu" else "cpu", getattr(torch, q.dtype.name)
        arrays = (q.swapaxes(1, 2), unpaged(k, "BGSD"), unpaged(v, "BGSD"))
        args = [torch.from_numpy(np.array(x, np.float32)).to(device, dtype) for x in arrays]
        attend = torch.nn.functional.scaled_dot_product_attention
        return Contender(
            run=lambda: attend(*args, is_causal=not decode, enable_gqa=True),
            wait=lambda _: torch.cuda.synchronize() if device == "cuda" else None,
            as_result=lambda out: out.float().cpu().numpy().swapaxes(1, 2),
        )

    peers: dict[str, Builder] = {}
    if platform == "gpu" and decode:
        # Key splits and pages per block. It has no default that suits both shapes, so it gets three tries.
        for splits, pages in ((4, 2), (16, 2), (16, 1)) if len(q) > 1 else ((16, 2), (64, 2), (64, 1)):
            options = {"k_splits": splits, "pages_per_compute_block": pages}
            peers[f"JAX Triton paged, {splits} x {pages}"] = functools.partial(
                jax_paged, "gpu", table, lengths, **options
            )
    if platform == "tpu" and decode:
        peers["JAX TPU paged"] = functools.partial(
            jax_paged, "tpu", lengths, table, pages_per_compute_block=32
        )
    if decode or q.shape[1] == length:  # These align their causal masks at the start.
        peers |= {"cuDNN, unpaged": cudnn} if platform == "gpu" else {}
        peers |= {"PyTorch SDPA, unpaged": torch_sdpa} if platform != "tpu" else {}
    return peers
