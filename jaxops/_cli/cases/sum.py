"""The calls of `sum`."""

import jax.numpy as jnp
from jax.typing import DTypeLike

import jaxops
from jaxops._cli.bench import streams
from jaxops._cli.cases.call import Call
from jaxops._cli.cases.draw import KEY_COUNTS, QUERY_COUNTS, STORED, Draw
from jaxops._cli.cases.example import Example, Labelled
from jaxops._cli.cases.inputs import BF16, F32, MIB, K, Shape, integers, on_grid
from jaxops._cli.cases.record import Cases, Timed, timed_by


def total(
    shape: Shape, axis: int | Shape | None, dtype: DTypeLike = BF16, result: DTypeLike | None = None
) -> Call:
    x = integers(-99, 100, *shape) if dtype == jnp.int32 else on_grid(dtype, *shape)
    # The scratch holds partial sums, far below a copy of the input.
    return Call(jaxops.sum, dict(x=x, axis=axis, dtype=result), scratch=MIB + x.nbytes // 50)


def _drawn(d: Draw) -> Call:
    shape = (d.of(QUERY_COUNTS), d.groups, d.of(KEY_COUNTS), d.dim)[d.of(range(4)) :]
    axis = tuple(a for a in range(len(shape)) if d.flag()) or None
    dtype = d.of((*STORED, jnp.int8, jnp.uint16, jnp.int32, jnp.bool))
    return total(shape, axis, dtype, d.of((None, None, F32, BF16, jnp.int32)))


def _timed(platform: str) -> Timed:
    """A CPU's inputs have 32 MiB, and an accelerator's 512 MiB."""
    side = 4 * K if platform == "cpu" else 16 * K
    rows = {
        "sum/whole": total((side, side), None),
        "sum/short-rows": total((side * side // 128, 128), (1,)),
        "sum/outer": total((side, side), (0,)),
    }
    if platform != "cpu":
        rows["sum/long-rows"] = total((8, side * side // 8), (1,))
        rows["sum/several"] = total((64, 64, 64, K), (0, 2))
    return timed_by(streams.total, rows)


SUM = Cases(
    "sum",
    examples=[Example(jaxops.sum, dict(x=Labelled("BTHD"), axis=(1, 2)), "BD")],
    checked={
        "plain": total((256, 1024), 1),
        "odd": total((3, 5, 7, 9, 11), (0, 2, 4), jnp.int32),
        "long": total((3_000_017,), None, F32),
        "long-columns": total((10_003, 1000), 0),
    },
    compiled={
        "sum-whole": total((16384, 16384), None),
        "sum-few-long-rows": total((8, 1 << 25), 1),
        "sum-many-short-rows": total((1 << 21, 128), 1),
        "sum-outer": total((16384, 16384), 0),
        "sum-middle-int8": total((64, 1024, 4096), 1, jnp.int8),
        "sum-several": total((64, 64, 64, 1024), (0, 2)),
        "sum-ragged-rows": total((100003, 1000), 1),
        "sum-ragged-columns": total((100003, 1000), 0),
    },
    compiled_odd={
        "sum-odd-3-columns": total((1000003, 3), 0, F32),
        "sum-odd-flat": total((1000003,), None, F32),
        "sum-odd-5-axes": total((3, 5, 7, 9, 11), (0, 2, 4), jnp.uint16, F32),
        "sum-odd-bool": total((83, 83), None, bool),
    },
    drawn=_drawn,
    timed=_timed,
)
