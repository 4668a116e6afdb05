"""Other libraries' attention, each in every form that may be its fastest.

A peer gets its inputs in its own layout beforehand, and an unpaged one gets only the live tokens. In decode,
the heads that share a key head can stand as that head's query rows, so that its keys are read once.
"""

import dataclasses
import functools
import importlib
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array

import jaxops
from jaxops._cli.bench import pytorch
from jaxops._cli.bench.case import Builder, Contender
from jaxops._cli.bench.job import Job, in_a_row

Form = Literal["grouped", "heads as rows", "keys repeated"]


def attention_peers(
    q: Array, k: Array, v: Array, table: Array, lengths: Array, times: int = 1
) -> dict[str, Builder]:
    call, platform = _Call(q, k, v, table, lengths, times), jax.default_backend()
    if platform == "tpu":
        blocks = (8, 32, 64) if call.is_decode else ()
        return {f"JAX TPU paged, {pages}": functools.partial(call.pallas, pages) for pages in blocks}
    if not call.is_decode and q.shape[1] != lengths[0]:
        return {}  # The peers align their causal masks at the start.

    peers: dict[str, Builder] = {}
    if platform == "gpu":
        peers["cuDNN, paged"] = functools.partial(call.cudnn_paged, "grouped")
        peers["cuDNN, unpaged"] = functools.partial(call.cudnn, "grouped")
        if call.is_decode:
            peers["cuDNN, paged, heads as rows"] = functools.partial(call.cudnn_paged, "heads as rows")
            peers["cuDNN, unpaged, heads as rows"] = functools.partial(call.cudnn, "heads as rows")
    other: Form = "heads as rows" if call.is_decode else "keys repeated"
    peers[f"PyTorch SDPA, {other}"] = functools.partial(call.torch, other)
    peers["PyTorch SDPA, enable_gqa"] = functools.partial(call.torch, "grouped")
    return peers


@dataclasses.dataclass(frozen=True)
class _Call:
    q: Array
    k: Array
    v: Array
    table: Array
    lengths: Array
    times: int

    @property
    def is_decode(self) -> bool:
        return self.q.shape[1] == 1

    @property
    def scale(self) -> float:
        return self.q.shape[3] ** -0.5

    def queries(self, form: Form) -> Array:
        """`[B, rows, heads, D]`."""
        if form != "heads as rows":
            return self.q
        return self.q.reshape(len(self.q), self.k.shape[1], -1, self.q.shape[3]).swapaxes(1, 2)

    def as_result(self, form: Form, out: Array) -> Array:
        return (out.swapaxes(1, 2) if form == "heads as rows" else out).reshape(self.q.shape)

    def unpaged(self, layout: jaxops.Layout) -> list[Array]:
        load = functools.partial(jaxops.paged_cache_load, max_len=int(self.lengths[0]), implementation="xla")
        return [load(x, self.table, self.lengths, layout=layout) for x in (self.k, self.v)]

    def in_jax(self, attend: Callable[..., Array], form: Form, *args: Array) -> Contender:
        return Job(in_a_row(attend, self.times), args, functools.partial(self.as_result, form))()

    def pallas(self, pages: int) -> Contender:
        kernel = importlib.import_module("jax.experimental.pallas.ops.tpu.paged_attention").paged_attention
        attend = functools.partial(kernel, pages_per_compute_block=pages)
        q, k, v = self.q[:, 0] * self.scale, self.k.swapaxes(0, 1), self.v.swapaxes(0, 1)
        return self.in_jax(attend, "grouped", q, k, v, self.lengths, self.table)

    def cudnn(self, form: Form) -> Contender:
        attend = functools.partial(
            jax.nn.dot_product_attention, is_causal=not self.is_decode, implementation="cudnn"
        )
        return self.in_jax(attend, form, self.queries(form), *self.unpaged("BSGD"))

    def cudnn_paged(self, form: Form) -> Contender:
        """jax ships this only in a private module."""
        cudnn = importlib.import_module("jax._src.cudnn.fused_attention_stablehlo")
        mask = cudnn.MaskType.PADDING if self.is_decode else cudnn.MaskType.PADDING_CAUSAL
        attend = functools.partial(cudnn.paged_attention, scale=self.scale, mask_type=mask)
        q, k, v = self.queries(form), self.k.swapaxes(1, 2), self.v.swapaxes(1, 2)
        q_lengths, table = jnp.full_like(self.lengths, q.shape[1]), self.table[:, None, :, None]
        return self.in_jax(attend, form, q, k, v, q_lengths, self.lengths, table, table)

    def torch(self, form: Form) -> Contender:
        attend = pytorch.library().nn.functional.scaled_dot_product_attention
        q, k, v = map(pytorch.tensor, (self.queries(form).swapaxes(1, 2), *self.unpaged("BGSD")))
        if form == "keys repeated":
            k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        attend = functools.partial(attend, is_causal=not self.is_decode, enable_gqa=form == "grouped")
        job = in_a_row(attend, self.times)
        return pytorch.contender(lambda: job(q, k, v), lambda out: self.as_result(form, out.swapaxes(1, 2)))


def latent_peers(queries: Array, pages: Array, table: Array, value_dim: int) -> dict[str, Builder]:
    """PyTorch's decode. Its fused CPU kernel needs values of the keys' size, as in the last form."""
    dim = queries.shape[3]

    def build(form: str) -> Contender:
        torch = pytorch.library()
        q, k = map(pytorch.tensor, (queries, pages[table].reshape(len(table), 1, -1, dim)))
        v = k if form == "SDPA, keys as values" else k[..., :value_dim]

        def run() -> object:
            if form == "two products":
                return torch.softmax((q * dim**-0.5) @ k.mT, -1) @ v
            return torch.nn.functional.scaled_dot_product_attention(q, k, v)

        return pytorch.contender(run, lambda out: out[..., :value_dim])

    if queries.shape[1] > 1 or jax.default_backend() == "tpu":
        return {}
    forms = ("two products", "SDPA", "SDPA, keys as values")
    return {f"PyTorch {form}": functools.partial(build, form) for form in forms}
