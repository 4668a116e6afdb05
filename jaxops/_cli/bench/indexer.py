"""The cases of `top_k` and the lightning indexer, with their baselines."""

import functools
import importlib
import inspect
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

import jaxops
from jaxops._cli.bench.case import (
    Builder,
    Case,
    Contender,
    compiled,
    flattened,
    jitted,
    multiplied_as,
    ours,
    over_chunks,
    reference,
    under,
)
from jaxops._cli.cases.call import Call
from jaxops._cli.cases.inputs import K, normal


class Sizes(NamedTuple):
    """A call of the indexer, over contiguous keys or over pages, with the sizes that its work depends on."""

    call: Call
    length: int
    heads: int
    dim: int
    top_k: int

    @classmethod
    def of(cls, call: Call) -> "Sizes":
        is_paged = "k_pages" in call.arguments
        length = call.shape("page_table")[1] * call.shape("k_pages")[2] if is_paged else call.shape("k")[1]
        _, _, heads, dim = call.shape("q")
        return cls(call, length, heads, dim, call.arguments["top_k"])

    def __str__(self) -> str:
        dtype = jnp.dtype(self.call.arguments["q"].dtype)
        return f"{self.length} tokens, H {self.heads}, D {self.dim}, top {self.top_k}, {dtype}"

    def operands(self) -> list[Array]:
        return self.call.on_device()

    def flops(self, keys: int) -> int:
        """Of one product over each query's visible keys, but at most `keys` of them."""
        pairs = keys * self.length - keys * (keys - 1) // 2
        return 2 * pairs * self.heads * self.dim


def top_k(call: Call) -> Case:
    (x,) = call.on_device()
    k = call.arguments["k"]

    def torch_topk() -> Contender:
        torch: Any = importlib.import_module("torch")
        on_gpu = jax.default_backend() == "gpu"
        tensor = torch.from_numpy(np.array(x)).to("cuda" if on_gpu else "cpu")
        return Contender(
            run=lambda: tensor.topk(k),
            wait=lambda _: torch.cuda.synchronize() if on_gpu else None,
            as_result=lambda out: out.values.cpu().numpy(),
        )

    contenders = ours(call, x, as_result=lambda out: out[0])
    peers = {"lax.top_k": functools.partial(lax.top_k, k=k)}
    if "is_stable" in inspect.signature(lax.top_k).parameters:
        peers["lax.top_k, unstable"] = functools.partial(lax.top_k, k=k, is_stable=False)
    for name, peer in peers.items():
        contenders[name] = functools.partial(jitted, peer, x, as_result=lambda out: out[0])
    contenders |= {"PyTorch topk": torch_topk} if jax.default_backend() != "tpu" else {}
    return Case(
        f"the best {k} of {x.shape[0]} x {x.shape[1]}, {x.dtype}",
        lambda: reference(call, x)()[0],
        contenders,
        bytes=x.nbytes,
        only_reads=True,
    )


def _plain_scores(q: Array, k: Array, weights: Array) -> Array:
    products = jnp.einsum(
        "bthd,bsd->bths", multiplied_as(q), multiplied_as(k), preferred_element_type=jnp.float32
    )
    return (jax.nn.relu(products) * weights[..., None]).sum(2)


def _over_chunks(
    select: Callable[..., Array], size: int, q: Array, k: Array, weights: Array, **options: Any
) -> Array:
    """The selected scores, from `select(q, k, weights, each query's end)` for `size` queries at a time."""
    ends = jnp.arange(1, q.shape[1] + 1)[None]
    return over_chunks(lambda q, *others: select(q, k, *others), size, q, weights, ends, **options)


def _step(index: Callable[..., Array]) -> Callable[..., Any]:
    """A loss and its gradients. Like the indexer's own loss, it does not depend on the order of the slots."""
    return jax.value_and_grad(lambda *args: jax.nn.logsumexp(index(*args) / 100, 2).sum(), (0, 1, 2))


def training(call: Call, chunk_sizes: tuple[int, ...]) -> Case:
    sizes = Sizes.of(call)
    args = call.on_device()

    def plain(q: Array, k: Array, weights: Array, end: Array) -> Array:
        visible = jnp.arange(k.shape[1])[None, None] < end[..., None]
        scores = jnp.where(visible, _plain_scores(q, k, weights), -jnp.inf)
        indices = checkpoint_name(lax.top_k(lax.stop_gradient(scores), sizes.top_k)[1], "indices")
        return jnp.take_along_axis(scores, indices, 2)

    def formula(q: Array, k: Array, weights: Array, end: Array) -> Array:
        return call.passing(causal=False, key_range=(0, end))(q, k, weights)[0]

    def as_result(out: Any) -> Array:
        return flattened(out[1])

    step = _step(lambda *args: call(*args)[0])
    contenders = ours(step, *args, as_result=as_result)
    # The plain checkpoint runs `top_k` again in the backward pass. Saving the indices spares it that.
    policies = {"": None, ", indices saved": jax.checkpoint_policies.save_only_these_names("indices")}
    for size, (note, policy) in itertools.product(chunk_sizes, policies.items()):
        baseline = _step(functools.partial(_over_chunks, plain, size, policy=policy))
        contenders[f"jnp by {size}{note}"] = functools.partial(jitted, baseline, *args, as_result=as_result)
    return Case(
        f"forward and backward, {sizes}",
        lambda: as_result(reference(_step(functools.partial(_over_chunks, formula, 64)), *args)()),
        contenders,
        tolerance=2e-2,
        flops=sizes.flops(sizes.length) + 3 * sizes.flops(sizes.top_k),
    )


def scoring(sizes: Sizes) -> Case:
    """The first of the forward pass's two kernels alone, which no public function runs."""
    from jaxops._core.args.indexer import IndexerArgs
    from jaxops._core.args.top_k import Selection
    from jaxops._core.pool import as_pool
    from jaxops._core.ranks import unrank
    from jaxops._core.target import find_target

    (q, k, weights), queries, platform = sizes.operands(), 4 * K, jax.default_backend()
    args = (q[:, :queries], k, weights[:, :queries])

    def kernel() -> Contender:
        jaxops.explain(jaxops.lightning_indexer, *args, implementation=platform)  # Raises if it cannot run.
        module = importlib.import_module(f"jaxops.pallas_kernels.{platform}.indexer.scores")

        def scores(q: Array, k: Array, weights: Array) -> Array:
            start, table = jnp.zeros(q.shape[:2], jnp.int32), jnp.zeros((1, 1), jnp.int32)
            keys, selection = as_pool(k[:, None]), Selection(sizes.top_k, sorted=True)
            call = IndexerArgs(
                q, weights, start, start + sizes.length, keys, table, table[0, 0], None, selection
            )
            target = find_target(q)
            tiling = module.ScoreTiling.choose(q, keys.layout, target)
            return module.index_scores(call, tiling, target)

        return jitted(scores, *args, as_result=lambda ranks: unrank(ranks[:, -8:]))

    return Case(
        f"{queries} queries that see all of {sizes}",
        lambda: _plain_scores(args[0][:, -8:], k, args[2][:, -8:]),
        {f"jaxops {platform}": kernel},
        tolerance=1e-3,
        flops=2 * queries * sizes.length * sizes.heads * sizes.dim,
    )


def backward(forward: Call) -> Case:
    sizes = Sizes.of(forward)
    q, k, weights = forward.on_device()
    _, indices = forward(q, k, weights)
    args = (q, k, weights, indices, normal(jnp.float32, *indices.shape).on_device(seed=3))
    contenders = ours(jaxops.lightning_indexer_grad, *args, as_result=flattened)
    atomic = functools.partial(jaxops.lightning_indexer_grad, deterministic=False)
    contenders["jaxops, deterministic=False"] = functools.partial(jitted, atomic, *args, as_result=flattened)

    def expected() -> Array:
        formula = jax.jit(under("reference", jaxops.lightning_indexer_grad))
        chunks = [[x[:, t : t + 256] for x in (q, *args[2:])] for t in range(0, sizes.length, 256)]
        parts = (formula(q, k.astype(jnp.float32), *rest) for q, *rest in chunks)
        dq, dk, dweights = zip(*parts, strict=True)
        return flattened([jnp.concatenate(dq, 1), sum(dk), jnp.concatenate(dweights, 1)])

    return Case(str(sizes), expected, contenders, tolerance=2e-2, flops=3 * sizes.flops(sizes.top_k))


def decode(call: Call) -> Case:
    sizes = Sizes.of(call)
    q, pages, *_ = args = call.on_device()
    batch = len(q)

    def plain(q: Array, pages: Array, weights: Array, table: Array, lengths: Array) -> Any:
        scores = _plain_scores(q, pages[table].reshape(batch, -1, sizes.dim), weights)
        visible = jnp.arange(sizes.length)[None, None] < lengths[:, None, None]
        return lax.top_k(jnp.where(visible, scores, -jnp.inf), sizes.top_k)

    contenders = ours(call, *args, as_result=lambda out: out[0])
    contenders["jnp gather, score, top_k"] = functools.partial(
        jitted, plain, *args, as_result=lambda out: out[0]
    )
    return Case(
        f"{batch} x 1 query, {sizes}",
        lambda: reference(call, *args)()[0],
        contenders,
        1e-3,
        bytes=pages.nbytes,
        only_reads=True,
    )


def memory(forward: Call) -> Case:
    args = forward.specs(jax.default_backend())
    scores, indices = jax.eval_shape(forward, *args)
    contenders: dict[str, Builder] = {
        "jaxops forward": functools.partial(compiled, forward, *args),
        "jaxops backward": functools.partial(compiled, jaxops.lightning_indexer_grad, *args, indices, scores),
    }
    return Case(str(Sizes.of(forward)), lambda: None, contenders)
