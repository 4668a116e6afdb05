"""Makes a CPU multiply float32 as a GPU does by default: in TF32, which keeps 10 bits of the fraction."""

import jax.numpy as jnp
from jax import lax
from jax._src.interpreters import mlir


def emulate():
    usual = mlir._platform_specific_lowerings["cpu"][lax.dot_general_p].rule

    def rounded(ctx, x, aval):
        if aval.dtype != jnp.float32:
            return x
        rule = mlir.lower_fun(lambda x: lax.reduce_precision(x, 8, 10), multiple_results=False)
        return rule(ctx.replace(primitive=None, avals_in=[aval], avals_out=[aval]), x)[0]

    def lower(ctx, *operands, precision, **params):
        if precision is None or lax.Precision.HIGHEST not in precision:
            operands = [rounded(ctx, *pair) for pair in zip(operands, ctx.avals_in, strict=True)]
        return usual(ctx, *operands, precision=precision, **params)

    mlir.register_lowering(lax.dot_general_p, lower, platform="cpu")
