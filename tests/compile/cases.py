"""The calls that both real compilers are given: the published sizes, sizes past 2^31 bytes, and odd ones."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.sharding import AbstractDevice, AbstractMesh, AxisType

import jaxops
from jaxops._core.pool import PageLayout, Pool

BF16, F16, F32, FP8 = jnp.bfloat16, jnp.float16, jnp.float32, jnp.float8_e4m3fn
Spec = jax.ShapeDtypeStruct
CHIPS = {
    "h100": ("NVIDIA H100 80GB HBM3", "gpu", "cuda"),
    "v5e": ("TPU v5 lite", "tpu", "tpu"),
    "7x": ("TPU7x", "tpu", "tpu"),
}


@dataclasses.dataclass(frozen=True)
class Case:
    fn: Callable
    args: Callable
    """From the platform, since the pytrees lay their pages out for it."""
    donated: int = 0
    """How many of the leading arguments."""
    scratch: int | None = 1 << 20
    """The bound on XLA's temporary bytes: far below the cache's size, or None where a copy is expected."""
    highest: bool = False

    @property
    def tuned(self):
        return self.scratch is not None


def ints(*shape):
    return Spec(shape, jnp.int32)


def pool(platform, pages, heads, page_size, head_dim, dtype, layers=2):
    """Pages as a `PagedKVCache` stores them on this platform."""
    layout = PageLayout.plain(dtype, page_size, head_dim).for_platform(platform)
    return jax.eval_shape(lambda: Pool.zeros(layers, pages, heads, layout))


def attention(
    batch, queries, length, heads=(32, 8), page=64, dim=128, dtype=BF16, kv=None, packed=0, **options
):
    width = math.ceil(length / page)
    odd, highest = options.pop("odd", False), options.pop("highest", False)
    q = Spec((packed, heads[0], dim) if packed else (batch, queries, heads[0], dim), dtype)

    def args(platform):
        pages = pool(platform, max(batch * width, 2**18 // page), heads[1], page, dim, kv or dtype)
        return q, pages, pages, ints(batch, width), ints(batch), ints(batch + bool(packed)), ints()

    def fn(q, k, v, table, lengths, rows, layer):
        rows = {"q_offsets" if packed else "q_lengths": rows}
        return jaxops.paged_attention(q, k, v, table, lengths, layer=layer, **rows, **options)

    # Copies of the queries and the results, and the partial results of split keys.
    scratch = (24 << 20) + (8 if packed else 3) * q.size * q.dtype.itemsize
    return Case(fn, args, scratch=None if odd else scratch, highest=highest)


def load(batch, length, heads=8, page=64, dim=128, kv=BF16, odd=False, **options):
    width = math.ceil(length / page)

    def args(platform):
        return (
            pool(platform, 2 * batch * width, heads, page, dim, kv),
            ints(batch, width),
            ints(batch),
            ints(),
        )

    def fn(pages, table, lengths, layer):
        return jaxops.paged_cache_load(pages, table, lengths, max_len=length, layer=layer, **options)

    # XLA gives a narrow result its own layout after the kernel, which takes up to three times its size.
    scratch = (1 << 20) + (dim % 128 > 0) * 3 * batch * length * heads * dim * 2
    return Case(fn, args, scratch=None if odd else scratch)


def store(batch, rows, heads=8, page=64, dim=128, kv=BF16, odd=False):
    update = Spec((batch, rows, heads, dim), BF16)

    def args(platform):
        return (
            pool(platform, 2**20 // page, heads, page, dim, kv),
            ints(batch, 128),
            update,
            ints(batch),
            ints(),
        )

    def fn(pages, table, update, step, layer):
        return jaxops.paged_cache_store(pages, table, update, step, layer=layer)

    return Case(fn, args, donated=True, scratch=None if odd else (8 << 20) + 8 * update.size)


def contiguous(operator, shape, axis, rows, dtype=BF16, odd=False):
    update = Spec((*shape[:axis], rows, *shape[axis + 1 :]), dtype)
    stack = Spec((4, *shape), dtype)

    def fn(stack, update, step, layer):
        return operator(stack, update, step, axis=axis, layer=layer)

    moved = operator is jaxops.kv_cache_shift  # The shift makes a new layer.
    scratch = (8 << 20) + 8 * update.size + moved * math.prod(shape) * stack.dtype.itemsize
    return Case(fn, lambda _: (stack, update, ints(shape[0]), ints()), True, None if odd else scratch)


def serving_step(kind, head_dim, dtype, **sizes):
    """A whole step over a pytree, in a scan over layers."""

    def args(_):
        create = functools.partial(kind.create, layers=4, sequences=16, max_len=16384, kv_heads=8, **sizes)
        cache = jax.eval_shape(lambda: create(head_dim=head_dim, dtype=dtype))
        return cache, Spec((16, 1, 32, head_dim), BF16), ints(16)

    def fn(cache, q, counts):
        def layer(state, index):
            cache, q = state
            cache = cache.write(index, q[:, :, :8], q[:, :, 8:16])
            return (cache, cache.attend(index, q)), None

        cache, q = jax.lax.scan(layer, (cache.extend(counts)[0], q), jnp.arange(4))[0]
        return cache.free(counts == 0), q

    return Case(fn, args, donated=True, scratch=24 << 20)


update = functools.partial(contiguous, jaxops.kv_cache_update)
shift = functools.partial(contiguous, jaxops.kv_cache_shift)

CASES = {
    "attention-decode-64x8K": attention(64, 1, 8192),
    "attention-decode-1x128K": attention(1, 1, 131072),
    "attention-decode-fp8": attention(64, 1, 8192, kv=FP8, k_scale=0.5, v_scale=2.0),
    "attention-decode-page16-d64": attention(8, 1, 4096, (9, 3), 16, 64, window=1000, sinks=1.0),
    "attention-decode-page256-d256": attention(8, 1, 8192, (16, 8), 256, 256, soft_cap=50.0),
    "attention-decode-page16-fp8": attention(8, 1, 4096, (64, 8), 16, 64, kv=FP8),
    "attention-decode-float32": attention(8, 1, 4096, (9, 3), 64, 64, F32),
    "attention-decode-32-heads": attention(8, 1, 4096, (32, 32)),
    "attention-prefill-8K": attention(1, 8192, 8192),
    "attention-prefill-chunk": attention(1, 128, 131072),
    "attention-prefill-fp8": attention(4, 512, 8192, kv=FP8, window=4096, soft_cap=30.0),
    "attention-prefill-d64": attention(4, 512, 4096, (9, 3), 16, 64),
    "attention-prefill-d256": attention(2, 2048, 8192, (16, 8), 128, 256),
    "attention-packed": attention(32, 0, 8192, packed=2048),
    "attention-odd-83-tokens": attention(3, 83, 83, (3, 3), 16, 32, F32, odd=True),
    "attention-odd-page5-d20": attention(2, 3, 83, (6, 2), 5, 20, causal=False, odd=True),
    "attention-odd-highest-d256": attention(2, 7, 512, (4, 2), 64, 256, F32, highest=True, odd=True),
    "attention-odd-mixed-types": attention(1, 17, 1100, (4, 1), 16, 192, F32, kv=FP8, odd=True),
    "load-odd-transposed-fp8": load(3, 83, 3, 5, 3, FP8, odd=True, scale=2.0, layout="BGDS"),
    "load-odd-to-fp8": load(3, 7, 3, 8, 1, odd=True, dtype=FP8),
    "load-odd-from-fp8": load(3, 7, 3, 5, 3, FP8, odd=True, scale=2.0),
    "load-64x8K": load(64, 8192),
    "load-heads-first-page16": load(16, 8192, page=16, layout="BGSD"),
    "load-transposed": load(16, 8192, layout="BGDS"),
    "load-fp8-scaled": load(16, 8192, page=256, kv=FP8, scale=0.5, dtype=BF16),
    "load-d64": load(16, 4096, 3, dim=64),
    "load-odd-83-tokens": load(3, 83, 3, 16, 32, F32, odd=True),
    "load-odd-3-heads": load(3, 83, 3, 16, 128, odd=True),
    "load-odd-page5-d20": load(3, 83, 3, 5, 20, FP8, odd=True, layout="BGDS"),
    "store-decode": store(64, 1),
    "store-prefill": store(4, 2048),
    "store-fp8-page16": store(64, 1, page=16, kv=FP8),
    "store-d64": store(8, 128, 3, 16, 64),
    "store-odd-page5-d20": store(3, 83, 3, 5, 20, F32, odd=True),
    "update-decode": update((8, 32768, 8, 128), 1, 1),
    "update-prefill-heads-first": update((8, 8, 32768, 128), 2, 512, FP8),
    "update-odd": update((3, 83, 3, 32), 1, 5, F32, odd=True),
    "shift-32K": shift((8, 32768, 8, 128), 1, 1),
    "shift-heads-first": shift((8, 8, 32768, 128), 2, 3, FP8),
    "shift-odd": shift((3, 83, 3, 33), 1, 5, F32, odd=True),
    "step-paged": serving_step(jaxops.PagedKVCache, 128, BF16, pages=4096),
    "step-paged-d64-fp8": serving_step(jaxops.PagedKVCache, 64, FP8, pages=4096),
    "step-contiguous": serving_step(jaxops.KVCache, 128, BF16),
}


@contextlib.contextmanager
def traced_for(mesh, case, implementation):
    with (
        jax.sharding.use_abstract_mesh(mesh),
        jaxops.use_implementation(implementation),
        jax.default_matmul_precision("highest" if case.highest else None),
    ):
        yield


def lower_for(chip, case):
    """Lowers `case` with the kernels of a chip that is only described. This needs no compiler."""
    kind, platform, lowering = CHIPS[chip]
    device = AbstractDevice(kind, 132 if platform == "gpu" else 1, platform)
    with traced_for(
        AbstractMesh((1,), ("device",), (AxisType.Auto,), abstract_device=device), case, platform
    ):
        jitted = jax.jit(lambda *args: case.fn(*args), donate_argnums=range(case.donated))
        return jitted.trace(*case.args(platform)).lower(lowering_platforms=(lowering,))


def compile_for(device, case, implementation, **compiler_options):
    """Traces `case` for a device that is not there, and compiles it with that device's compiler."""
    mesh = jax.sharding.Mesh([device], ("device",))
    sharding = jax.NamedSharding(mesh, jax.P())
    with traced_for(mesh.abstract_mesh, case, implementation):
        args = case.args("tpu" if device.platform == "tpu" else "gpu")
        args = jax.tree.map(lambda x: Spec(x.shape, x.dtype, sharding=sharding), args)
        # A new function each time, so that nothing comes from a cache and the compiler writes its reports.
        jitted = jax.jit(lambda *args: case.fn(*args), donate_argnums=range(case.donated))
        return jitted.lower(*args).compile(compiler_options)


def assert_no_cache_is_copied(compiled, case):
    memory = compiled.memory_analysis()
    if case.tuned:
        assert memory.temp_size_in_bytes <= case.scratch
        if case.donated:
            assert memory.alias_size_in_bytes >= 0.99 * memory.output_size_in_bytes
