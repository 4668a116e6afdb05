"""The benchmarks of `range_attention`, beside JAX's, cuDNN's and PyTorch's attention."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxops
from jaxops._cli.bench import pytorch
from jaxops._cli.bench.case import Builder, Case, Contender
from jaxops._cli.bench.job import Job, flattened, over_chunks
from jaxops._cli.cases.call import Call
from jaxops._cli.cases.inputs import normal

_REFERENCE_QUERIES = 128


def attention(call: Call, training: bool, drop_in: bool = False) -> Case:
    """With `training`, the job is the forward pass and then the backward pass."""
    q, *keys = operands = call.on_device()
    (batch, queries, heads, dim), groups = q.shape, keys[0].shape[2]
    is_latent = "v" not in call.inputs
    value_dim = call.constant("v") if is_latent else call.shape("v")[3]
    window, compression = call.arguments.get("window"), call.arguments.get("compression", 1)
    dout = normal(q.dtype, batch, queries, heads, value_dim).on_device(seed=3) if training else None

    job, platform = Job(_passes(call), (dout, *operands), flattened), jax.default_backend()
    contenders = _through_the_drop_in(job) if drop_in else job.ours()
    if training and platform == "gpu" and not drop_in:
        contenders["jaxops, deterministic=False"] = job.by(_passes(call.passing(deterministic=False)))
    if not is_latent and compression == 1:
        band = window and (window - 1, 0)
        peer = functools.partial(jax.nn.dot_product_attention, is_causal=True, local_window_size=band)
        if platform == "gpu":
            contenders["cuDNN"] = job.by(_passes(functools.partial(peer, implementation="cudnn")))
        elif window is None:
            contenders["jax.nn.dot_product_attention"] = job.by(_passes(peer))
        if window is None and platform != "tpu":
            contenders["PyTorch SDPA"] = functools.partial(_in_torch, dout, operands, False)
            if heads > groups:
                contenders["PyTorch SDPA, keys repeated"] = functools.partial(_in_torch, dout, operands, True)

    # The keys are float32, or the chunks' gradients would be added up in bfloat16.
    formula = job.by(_passes(functools.partial(_in_chunks, call)), (dout, q, *(x.astype("f") for x in keys)))
    pairs = batch * int(np.minimum(np.arange(1, queries + 1) // compression, window or call.num_keys).sum())
    channels = 4 * dim + 3 * value_dim if training else dim + value_dim
    mask = f"window {window}" if window else f"compression {compression}" if compression > 1 else "causal"
    sizes = f"{batch} x {queries} tokens, {mask}, {heads}/{groups} heads, D {dim}, Dv {value_dim}, {q.dtype}"
    return Case(sizes, contenders, formula.expected, tolerance=2e-2, flops=2 * pairs * heads * channels)


def _through_the_drop_in(job: Job) -> dict[str, Builder]:
    """A causal job through `dot_product_attention`, as JAX's users call it and as Flax does."""

    def with_mask(q: Array, k: Array, v: Array) -> Array:
        return jaxops.dot_product_attention(q, k, v, mask=jnp.tri(q.shape[1], dtype=jnp.bool_))

    causal = job.by(_passes(functools.partial(jaxops.dot_product_attention, is_causal=True)))
    return {
        f"jaxops {causal.first_choice().implementation}*": causal,
        "jaxops, a causal mask": job.by(_passes(with_mask)),
    }


def _passes(attend: Callable[..., Array]) -> Callable[..., tuple[Array, ...]]:
    """A function that returns the output, and then the gradients if it is given a `dout`."""

    def run(dout: Array | None, *operands: Array) -> tuple[Array, ...]:
        if dout is None:
            return (attend(*operands),)
        out, pull_back = jax.vjp(attend, *operands)
        return out, *pull_back(dout)

    return run


def _in_torch(cotangent: Array | None, operands: Sequence[Array], repeats_keys: bool) -> Contender:
    """Causal attention, on inputs that are put in PyTorch's layout beforehand."""
    torch = pytorch.library()
    dout = None if cotangent is None else pytorch.tensor(cotangent.swapaxes(1, 2))
    q, k, v = (pytorch.tensor(x.swapaxes(1, 2)).requires_grad_(dout is not None) for x in operands)
    ratio = q.shape[1] // k.shape[1]

    def run() -> object:
        keys = (x.repeat_interleave(ratio, 1) if repeats_keys else x for x in (k, v))
        attend = torch.nn.functional.scaled_dot_product_attention
        out = attend(q, *keys, is_causal=True, enable_gqa=ratio > 1 and not repeats_keys)
        return (out,) if dout is None else (out, *torch.autograd.grad(out, (q, k, v), dout))

    return pytorch.contender(run, lambda results: flattened([x.swapaxes(1, 2) for x in results]))


def _in_chunks(call: Call, q: Array, *keys: Array) -> Array:
    """The call a few queries at a time, so that the reference's logits fit."""
    positions = jnp.arange(q.shape[1], dtype=jnp.int32)[None]

    def sequence(index: int) -> Array:
        def attend(q: Array, positions: Array) -> Array:
            return call.passing(q_positions=positions)(q, *(x[index, None] for x in keys))

        return over_chunks(attend, _REFERENCE_QUERIES, q[index, None], positions)

    return jnp.concatenate([sequence(index) for index in range(len(q))])
