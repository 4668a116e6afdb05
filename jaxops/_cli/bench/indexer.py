"""The benchmarks of `top_k` and the lightning indexer."""

import functools
import importlib
import inspect
import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

import jaxops
from jaxops._cli.bench import pytorch
from jaxops._cli.bench.attention import causal_pairs
from jaxops._cli.bench.case import Case, Contender, only_compiled
from jaxops._cli.bench.job import Job, first, flattened, gradients, multiplied_as, over_chunks
from jaxops._cli.cases.call import Call
from jaxops._cli.cases.inputs import K, normal
from jaxops._core.args.indexer import IndexerArgs
from jaxops._core.args.top_k import Selection
from jaxops._core.pool import as_pool
from jaxops._core.ranks import unrank
from jaxops._core.target import find_target


def top_k(call: Call) -> Case:
    (x,) = call.on_device()
    job, k = Job(call, [x], first), call.constant("k")

    def in_torch() -> Contender:
        tensor = pytorch.tensor(x)
        return pytorch.contender(lambda: tensor.topk(k).values)

    contenders = job.ours() | {"lax.top_k": job.by(functools.partial(lax.top_k, k=k))}
    if "is_stable" in inspect.signature(lax.top_k).parameters:
        contenders["lax.top_k, unstable"] = job.by(functools.partial(lax.top_k, k=k, is_stable=False))
    if jax.default_backend() != "tpu":
        contenders["PyTorch topk"] = in_torch
    sizes = f"the best {k} of {x.shape[0]} x {x.shape[1]}, {x.dtype}"
    return Case(sizes, contenders, job.expected, bytes=x.nbytes, only_reads=True)


def _sizes(call: Call) -> str:
    _, _, heads, dim = call.shape("q")
    return f"{call.num_keys} tokens, H {heads}, D {dim}, top {call.constant('top_k')}, {call.dtype('q')}"


def _flops(call: Call, keys: int) -> int:
    """Of one product over each query's visible keys, but at most `keys` of them."""
    _, _, heads, dim = call.shape("q")
    return 2 * causal_pairs(keys, call.num_keys) * heads * dim


def _plain_scores(q: Array, k: Array, weights: Array) -> Array:
    products = jnp.einsum("bthd,bsd->bths", multiplied_as(q), multiplied_as(k), preferred_element_type="f")
    return (jax.nn.relu(products) * weights[..., None]).sum(2)


def _step(index: Callable[..., Array]) -> Callable[..., object]:
    """A loss and its gradients. Like the indexer's own loss, it does not depend on the order of the slots."""
    return jax.value_and_grad(lambda *args: jax.nn.logsumexp(index(*args) / 100, 2).sum(), (0, 1, 2))


def _step_in_chunks(
    select: Callable[..., Array], size: int, policy: Callable[..., bool] | None = None
) -> Callable[..., object]:
    """`select(q, k, weights, each query's end)` gives the selected scores of `size` queries at a time."""

    def index(q: Array, k: Array, weights: Array) -> Array:
        ends = jnp.arange(1, q.shape[1] + 1)[None]
        return over_chunks(lambda q, *others: select(q, k, *others), size, q, weights, ends, policy=policy)

    return _step(index)


def training(call: Call) -> Case:
    slots = call.constant("top_k")

    def plain(q: Array, k: Array, weights: Array, end: Array) -> Array:
        visible = jnp.arange(k.shape[1])[None, None] < end[..., None]
        scores = jnp.where(visible, _plain_scores(q, k, weights), -jnp.inf)
        indices = checkpoint_name(lax.top_k(lax.stop_gradient(scores), slots)[1], "indices")
        return jnp.take_along_axis(scores, indices, 2)

    def formula(q: Array, k: Array, weights: Array, end: Array) -> Array:
        return call.passing(causal=False, key_range=(0, end))(q, k, weights)[0]

    job = Job(_step(lambda *args: call(*args)[0]), call.on_device(), gradients)
    contenders = job.ours()
    chunk_sizes = (8,) if jax.default_backend() == "cpu" else (64, 256)
    # The plain checkpoint runs `top_k` again in the backward pass. Saving the indices spares it that.
    policies = {"": None, ", indices saved": jax.checkpoint_policies.save_only_these_names("indices")}
    for size, (note, policy) in itertools.product(chunk_sizes, policies.items()):
        contenders[f"jnp by {size}{note}"] = job.by(_step_in_chunks(plain, size, policy))
    return Case(
        f"forward and backward, {_sizes(call)}",
        contenders,
        job.by(_step_in_chunks(formula, 64)).expected,
        tolerance=2e-2,
        flops=_flops(call, call.num_keys) + 3 * _flops(call, slots),
    )


def scoring(call: Call) -> Case:
    """The first of the forward pass's two kernels alone, which no public function runs."""
    (q, k, weights), queries, platform = call.on_device(), 4 * K, jax.default_backend()
    q, weights = q[:, :queries], weights[:, :queries]

    def kernel() -> Contender:
        jaxops.explain(jaxops.lightning_indexer, q, k, weights, implementation=platform)  # It may refuse.
        module = importlib.import_module(f"jaxops.pallas_kernels.{platform}.indexer.scores")

        def scores(q: Array, k: Array, weights: Array) -> Array:
            start, table = jnp.zeros(q.shape[:2], jnp.int32), jnp.zeros((1, 1), jnp.int32)
            keys, selection = as_pool(k[:, None]), Selection(call.constant("top_k"), sorted=True)
            args = IndexerArgs(
                q, weights, start, start + call.num_keys, keys, table, table[0, 0], None, selection
            )
            target = find_target(q)
            return module.index_scores(args, module.ScoreTiling.choose(q, keys.layout, target), target)

        return Job(scores, (q, k, weights), lambda ranks: unrank(ranks[:, -8:]))()

    return Case(
        f"{queries} queries that see all of {_sizes(call)}",
        {f"jaxops {platform}": kernel},
        lambda: _plain_scores(q[:, -8:], k, weights[:, -8:]),
        tolerance=1e-3,
        flops=2 * call.num_keys * q.size,
    )


def backward(forward: Call) -> Case:
    """The backward pass is given the selection of the `forward` call."""
    q, k, weights = forward.on_device()
    _, indices = forward(q, k, weights)
    dy = normal(jnp.float32, *indices.shape).on_device(seed=3)
    job = Job(jaxops.lightning_indexer_grad, (q, k, weights, indices, dy), flattened)

    def expected() -> Array:
        formula = jax.jit(functools.partial(jaxops.lightning_indexer_grad, implementation="reference"))
        chunks = [[x[:, t : t + 256] for x in (q, weights, indices, dy)] for t in range(0, q.shape[1], 256)]
        with jax.default_matmul_precision("highest"):
            parts = [formula(q, k.astype(jnp.float32), *rest) for q, *rest in chunks]
        dq, dk, dweights = zip(*parts, strict=True)
        return flattened([jnp.concatenate(dq, 1), sum(dk), jnp.concatenate(dweights, 1)])

    atomic = job.by(functools.partial(jaxops.lightning_indexer_grad, deterministic=False))
    contenders = job.ours() | {"jaxops, deterministic=False": atomic}
    flops = 3 * _flops(forward, forward.constant("top_k"))
    return Case(_sizes(forward), contenders, expected, tolerance=2e-2, flops=flops)


def decode(call: Call) -> Case:
    q, pages, *_ = args = call.on_device()

    def plain(q: Array, pages: Array, weights: Array, table: Array, lengths: Array) -> object:
        scores = _plain_scores(q, pages[table].reshape(len(q), -1, q.shape[3]), weights)
        visible = jnp.arange(call.num_keys)[None, None] < lengths[:, None, None]
        return lax.top_k(jnp.where(visible, scores, -jnp.inf), call.constant("top_k"))

    job = Job(call, args, first)
    contenders = job.ours() | {"jnp gather, score, top_k": job.by(plain)}
    sizes = f"{len(q)} x 1 query, {_sizes(call)}"
    return Case(sizes, contenders, job.expected, tolerance=1e-3, bytes=pages.nbytes, only_reads=True)


def second_stage(call: Call) -> Case:
    """It has no baseline but the rows of its other sizes."""
    job, (batch, _, count) = Job(call, call.on_device(), first), call.shape("candidates")
    keys = count * call.constant("block_size")
    return Case(
        f"{batch} x 1 query, {keys} candidate keys of {_sizes(call)}",
        job.ours(),
        job.expected,
        tolerance=1e-3,
        bytes=batch * keys * call.shape("q")[3] * call.dtype("k_pages").itemsize,
        only_reads=True,
    )


def memory(forward: Call) -> Case:
    args = forward.specs(jax.default_backend())
    scores, indices = jax.eval_shape(forward, *args)
    backward = jaxops.lightning_indexer_grad, (*args, indices, scores)
    return only_compiled(_sizes(forward), {"jaxops forward": (forward, args), "jaxops backward": backward})
