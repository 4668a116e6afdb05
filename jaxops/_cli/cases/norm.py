"""The calls of the four forms of the quantised RMS norm."""

import jax.numpy as jnp
from jax.typing import DTypeLike

import jaxops
from jaxops._cli.bench import streams
from jaxops._cli.cases.call import Call
from jaxops._cli.cases.draw import DIMS, WIDE, Draw
from jaxops._cli.cases.example import SCALE, Example, Labelled
from jaxops._cli.cases.inputs import BF16, F32, FP8, K, Shape, given, normal
from jaxops._cli.cases.record import Cases, Timed, timed_by


def norm(
    shape: Shape,
    dtype: DTypeLike = BF16,
    result: DTypeLike = jnp.int8,
    dynamic: bool = False,
    residual: DTypeLike | None = None,
    per_channel: bool = False,
) -> Call:
    """`residual` is its type. The parameters have the data's type, or float32 with a scale `per_channel`."""
    arguments = {"x": normal(dtype, *shape)}
    operator = getattr(jaxops, f"{'add_' * bool(residual)}{'dynamic_' * dynamic}quant_rms_norm")
    if residual:
        arguments["residual"] = normal(residual, *shape)
    parameter = normal(F32 if per_channel else dtype, shape[-1])
    arguments |= dict(gamma=parameter, beta=parameter)
    if not dynamic:
        arguments["scale"] = parameter if per_channel else given(0.05, F32)
        arguments["offset"] = parameter if per_channel else given(3, F32)
    # One fp8 value that rounds the other way moves by an eighth.
    return Call(operator, {**arguments, "dtype": result}, tolerance=6e-2 if result == FP8 else 2e-2)


def _drawn(d: Draw) -> Call:
    width, dynamic, added = d.of((*DIMS, 4096, 7168, 8200, 12289, 32768)), d.flag(), d.flag()
    call = norm((d.batch, d.queries, width), d.dtype, dynamic=dynamic, residual=d.key_type if added else None)
    gamma = normal(d.of(WIDE), width)
    if not dynamic:
        scale = d.of((gamma, normal(F32)))
        call = call.passing(scale=scale, offset=scale)
    return call.passing(gamma=gamma, beta=gamma, dtype=d.of((jnp.int8, FP8)))


def _timed(platform: str) -> Timed:
    """A CPU's inputs have 32 MiB, and an accelerator's at least 256 MiB."""
    count = 4 * K if platform == "cpu" else 32 * K
    rows = {
        "norm/4096": norm((count, 4 * K)),
        "norm/add-dynamic-4096": norm((count, 4 * K), dynamic=True, residual=BF16),
        "norm/dynamic-fp8-7168": norm((count * 5 // 8, 7 * K), result=FP8, dynamic=True),
    }
    if platform != "cpu":
        rows["norm/32768"] = norm((4 * K, 32 * K))
        rows["norm/one-row"] = norm((1, 4 * K), dynamic=True)
    return timed_by(streams.norm, rows)


DYNAMIC = dict(x=Labelled("BTD"), gamma=Labelled("D"), beta=Labelled("D"))
GIVEN_SCALE = dict(DYNAMIC, scale=SCALE, offset=Labelled(""))

QUANT_RMS_NORM = Cases(
    "quant_rms_norm",
    examples=[
        Example(jaxops.quant_rms_norm, GIVEN_SCALE, "BTD", "BT"),
        Example(jaxops.dynamic_quant_rms_norm, DYNAMIC, "BTD BT1", "BT"),
        Example(jaxops.add_quant_rms_norm, dict(GIVEN_SCALE, residual=Labelled("BTD")), "BTD BTD", "BT"),
        Example(
            jaxops.add_dynamic_quant_rms_norm, dict(DYNAMIC, residual=Labelled("BTD")), "BTD BT1 BTD", "BT"
        ),
    ],
    checked={
        "plain": norm((64, 1024), dynamic=True, residual=BF16),
        "odd": norm((15, 83), F32, dynamic=True, residual=F32),
        "wide-fp8": norm((70, 17_000), result=FP8, dynamic=True, residual=BF16),
        "long": norm((1100, 4096)).passing(scale=0.05, offset=3),
    },
    compiled={
        "norm-4096": norm((32768, 4096)),
        "norm-7168-dynamic-fp8": norm((8, 4096, 7168), result=FP8, dynamic=True),
        "norm-4096-add-dynamic": norm((32768, 4096), dynamic=True, residual=BF16),
        "norm-32768-dynamic": norm((4096, 32768), dynamic=True),
        "norm-32768-add-float32": norm((4096, 32768), F32, residual=F32),
        "norm-576": norm((100, 576), dynamic=True),
        "norm-1000": norm((1000, 1000), residual=F32, per_channel=True),
    },
    compiled_odd={
        "norm-one-row": norm((1, 4096), dynamic=True),
        "norm-odd-83": norm((3, 5, 83), F32, FP8, dynamic=True, residual=BF16),
        "norm-odd-one-element": norm((1,), result=FP8, dynamic=True),
    },
    drawn=_drawn,
    timed=_timed,
)
