"""The scratch memory of a training layer's operators, from the compiler. Nothing is run."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import AxisType, Mesh
from jax.stages import Compiled, CompilerOptions

import jaxops
from jaxops._cli import described_gpus
from jaxops._cli.bench.case import Case, Contender, only_compiled, scratch_of
from jaxops._cli.cases.call import Call
from jaxops._cli.cases.inputs import BF16, F32, MIB, Input, K, integers, key_indices, normal
from jaxops._cli.workers import Report, Worker, serve
from jaxops._parallel.sharding import sharded_like

_DEVICES = 8
_KEYS = ("k", "v", "index_k")
_BY_HEAD = ("q", "index_q", "weights", "lse")
_TIMEOUT_SECONDS = 250


def deepseek_v32(tokens: int) -> dict[str, Call]:
    """The sparse stage's operators and the warm-up's. The attention has the latent form."""
    q, k = normal(BF16, 1, tokens, 128, 576), normal(BF16, 1, tokens, 1, 576)
    dense = dict(q=q, k=k, v=512, q_positions=integers(0, tokens, 1, tokens), return_lse=True)
    return _selecting(q, k, 512, top_k=2048) | {
        "range_attention": Call(jaxops.range_attention, dense, differentiated=2)
    }


def deepseek_v4(tokens: int) -> dict[str, Call]:
    """The operators of V4-Pro's compressed sparse layers, and of its heavily compressed ones."""
    q = normal(BF16, 1, tokens, 128, 512)
    common = dict(v=512, q_positions=integers(0, tokens, 1, tokens), return_lse=True)
    window = dict(q=q, k=normal(BF16, 1, tokens, 1, 512), sinks=normal(F32, 128), window=128, **common)
    heavy = dict(q=q, k=normal(BF16, 1, tokens // 128, 1, 512), compression=128, **common)
    lse = normal(F32, *q.shape[:3])

    def merge(out: Array, lse: Array, other_out: Array, other_lse: Array) -> tuple[Array, Array]:
        return jaxops.merge_attention((out, lse), (other_out, other_lse))

    return _selecting(q, normal(BF16, 1, tokens // 4, 1, 512), 512, top_k=1024) | {
        "range_attention, window": Call(jaxops.range_attention, window, differentiated=3),
        "range_attention, by 128": Call(jaxops.range_attention, heavy, differentiated=2),
        "merge_attention": Call(merge, dict(out=q, lse=lse, other_out=q, other_lse=lse), differentiated=4),
    }


def _selecting(q: Input, k: Input, value_dim: int, top_k: int) -> dict[str, Call]:
    """The indexer, the attention over its selection, and its two losses."""
    tokens, keys = q.shape[1], k.shape[1]
    index_q, index_k = normal(BF16, 1, tokens, 64, 128), normal(BF16, 1, keys, 128)
    weights, lse = normal(F32, 1, tokens, 64), normal(F32, *q.shape[:3])
    masks = dict(q_positions=integers(0, tokens, 1, tokens), compression=tokens // keys)
    scores, indices = normal(F32, 1, tokens, top_k), key_indices(keys, 1, tokens, top_k)
    indexer = dict(q=index_q, k=index_k, weights=weights, top_k=top_k, **masks)
    attention = dict(q=q, k=k, v=value_dim, indices=indices, return_lse=True)
    selected = dict(scores=scores, indices=indices, q=q, k=k, lse=lse)
    dense = dict(index_q=index_q, index_k=index_k, weights=weights, q=q, k=k, lse=lse, **masks)
    return {
        "lightning_indexer": Call(jaxops.lightning_indexer, indexer, differentiated=3),
        "sparse_attention": Call(jaxops.sparse_attention, attention, differentiated=2),
        "indexer_kl_loss": Call(jaxops.indexer_kl_loss, selected, differentiated=1),
        "indexer_warmup_loss": Call(jaxops.indexer_warmup_loss, dense, differentiated=3),
    }


def minimax_m3(tokens: int) -> dict[str, Call]:
    """Each of 4 key heads selects 16 blocks of 128."""
    q, k = normal(BF16, 1, tokens, 64, 128), normal(BF16, 1, tokens, 4, 128)
    index_k, positions = normal(BF16, 1, tokens, 128), integers(0, tokens, 1, tokens)
    indexer = dict(q=normal(BF16, 1, tokens, 4, 128), k=index_k, q_positions=positions)
    dense = dict(index_q=indexer["q"], index_k=index_k, q=q, k=k, q_positions=positions)
    return {
        "block_indexer": Call(
            jaxops.block_indexer, dict(indexer, block_size=128, top_k=16, keep_last=1), differentiated=2
        ),
        **_on_blocks(q, k, (4, 16), block_size=128),
        "indexer_warmup_loss": Call(_warm_up_by_key_head, dense, differentiated=2),
    }


def _warm_up_by_key_head(index_q: Array, index_k: Array, q: Array, k: Array, q_positions: Array) -> Array:
    """The manual's warm-up of a `block_indexer`."""

    def of_key_head(own: Array, q: Array, k: Array) -> Array:
        both = jnp.concatenate([own, -own], 2)
        signs = jnp.broadcast_to(jnp.array([1.0, -1.0]), both.shape[:3])
        return jaxops.indexer_warmup_loss(both, index_k, signs, q, k, q_positions=q_positions)

    by_key_head = (jnp.split(x, k.shape[2], 2) for x in (index_q, q, k))
    return jnp.stack(list(map(of_key_head, *by_key_head))).mean(0)


def qwen4(tokens: int) -> dict[str, Call]:
    """A query selects 512 blocks of 4 by their pooled keys, and also reads its unfinished one."""
    q, k = normal(BF16, 1, tokens, 16, 256), normal(BF16, 1, tokens, 2, 256)
    index_q, pooled, weights = q, normal(BF16, 1, tokens // 4, 256), normal(F32, 1, tokens, 16)
    positions = integers(0, tokens, 1, tokens)
    indexer = dict(q=index_q, k=pooled, weights=weights, top_k=512, compression=4, q_positions=positions)
    dense = dict(
        index_q=index_q, index_k=pooled, weights=weights, q=q, k=k, block_size=4, q_positions=positions
    )
    return {
        "lightning_indexer": Call(jaxops.lightning_indexer, indexer, differentiated=3),
        **_on_blocks(q, k, (513,), block_size=4),
        "indexer_warmup_loss": Call(jaxops.indexer_warmup_loss, dense, differentiated=3),
    }


def _on_blocks(q: Input, k: Input, lists: tuple[int, ...], block_size: int) -> dict[str, Call]:
    """The attention over each query's `lists` of blocks, and its loss."""
    tokens = q.shape[1]
    blocks = integers(-1, tokens // block_size, 1, tokens, *lists)
    common = dict(
        indices=blocks, block_size=block_size, causal=True, q_positions=integers(0, tokens, 1, tokens)
    )
    attention = dict(q=q, k=k, v=k, return_lse=True, **common)
    selected = dict(scores=normal(F32, *blocks.shape), q=q, k=k, lse=normal(F32, *q.shape[:3]), **common)
    return {
        "sparse_attention": Call(jaxops.sparse_attention, attention, differentiated=3),
        "indexer_kl_loss": Call(jaxops.indexer_kl_loss, selected, differentiated=1),
    }


def block_indexer_with_its_loss(tokens: int) -> Case:
    def loss(indexer: tuple[Array, Array], q: Array, k: Array, lse: Array) -> Array:
        scores, blocks = jaxops.block_indexer(*indexer, block_size=128, top_k=16, keep_last=1)
        return jaxops.indexer_kl_loss(scores, blocks, q, k, block_size=128, causal=True, lse=lse).mean()

    calls = minimax_m3(tokens)
    index_q, index_k, *_ = calls["block_indexer"].specs(jax.default_backend())
    _, q, k, lse, *_ = calls["indexer_kl_loss"].specs(jax.default_backend())
    return only_compiled(
        f"MiniMax-M3's indexer and its loss, forward and backward, {tokens // K}K tokens",
        {"jaxops": (jax.value_and_grad(loss), [(index_q, index_k), q, k, lse])},
    )


def on_eight_h100s(layer: Callable[[int], Mapping[str, Call]]) -> Case:
    def build(call: Call) -> Contender:
        mesh = mesh_of(described_gpus.devices("h100", _DEVICES), head_shards=1)
        compiled, implementations = both_passes(call, mesh)
        scratch, keys = scratch_of(compiled), gathered_bytes(call)
        note = (
            f"{scratch / MIB:.0f} MiB of scratch; the gathered keys and their gradient are {keys / MIB:.0f}"
        )
        return Contender(None, scratch=scratch, note="; runs as ".join([note, *sorted(implementations)]))

    contenders = {f"jaxops {name}": functools.partial(build, call) for name, call in layer(K * K).items()}
    return Case("forward and backward, 1M tokens by position over 8 H100s, a device", contenders)


def warm_up_on_eight_cpus() -> Case:
    def build(head_shards: int) -> Contender:
        # The number of CPU devices is fixed when a process first uses jax.
        with contextlib.closing(Worker.of_module(__name__)) as worker:
            outcome = worker.run([head_shards], _TIMEOUT_SECONDS)
        if outcome.failure:
            raise RuntimeError(outcome.last_words)
        return Contender(None, scratch=outcome.reports[0]["scratch"])

    contenders = {
        f"jaxops, context {_DEVICES // n} x heads {n}": functools.partial(build, n) for n in (1, 2, 4, 8)
    }
    return Case("V3.2's warm-up loss and its gradient, 128K tokens over 8 CPUs, a device", contenders)


def mesh_of(devices: Sequence[jax.Device], head_shards: int, kind: AxisType = AxisType.Explicit) -> Mesh:
    shape = (len(devices) // head_shards, head_shards)
    return jax.make_mesh(shape, ("context", "heads"), (kind, kind), devices=devices)


def both_passes(call: Call, mesh: Mesh, options: CompilerOptions | None = None) -> tuple[Compiled, set[str]]:
    """The compiled results and gradients of `call`, for given cotangents, and the implementations in it."""

    def placed(name: str, x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        spec = jax.P(None, "context", "heads") if name in _BY_HEAD else jax.P(None, "context")
        return jax.ShapeDtypeStruct(
            x.shape, x.dtype, sharding=jax.NamedSharding(mesh, spec if len(x.shape) > 1 else jax.P())
        )

    def forward(arrays: list[Array]) -> tuple[list[Array], Callable[..., object], list[Array]]:
        def split(*leading: Array) -> tuple[list[Array], list[Array]]:
            results = jax.tree.leaves(call(*leading, *arrays[call.differentiated :]))
            return [x for x in results if x.dtype != jnp.int32], [x for x in results if x.dtype == jnp.int32]

        return jax.vjp(split, *arrays[: call.differentiated], has_aux=True)

    def step(arrays: list[Array], cotangents: list[Array]) -> object:
        floats, pull_back, integers = forward(arrays)
        return floats, integers, pull_back(list(map(sharded_like, cotangents, floats)))

    arrays = [placed(name, x) for name, x in zip(call.inputs, call.specs("gpu"), strict=True)]
    with jax.set_mesh(mesh):
        cotangents = [placed("", x) for x in jax.eval_shape(lambda x: forward(x)[0], arrays)]
        implementations = {choice.implementation for choice in jaxops.explain(step, arrays, cotangents)}
        return jax.jit(step).lower(arrays, cotangents).compile(options), set(implementations)


def gathered_bytes(call: Call) -> int:
    """What a device must hold in any case: whole bfloat16 keys, and their float32 gradient, if any."""
    return sum(
        math.prod(call.shape(name)) * (2 + 4 * (i < call.differentiated))
        for i, name in enumerate(call.inputs)
        if name in _KEYS
    )


def _warm_up_scratch(head_shards: int) -> Iterator[Report]:
    call = deepseek_v32(128 * K)["indexer_warmup_loss"]
    compiled, _ = both_passes(call, mesh_of(jax.devices(), head_shards))
    yield {"scratch": scratch_of(compiled)}


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", _DEVICES)
    serve(_warm_up_scratch)
