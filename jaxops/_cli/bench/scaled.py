"""The benchmark of decode from rows with their own scales, beside the same tokens in bfloat16."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._cli.bench.case import Builder, Case
from jaxops._cli.bench.job import Job
from jaxops._cli.cases.call import Call
from jaxops._cli.cases.scaled import Scaling


def decode(scalings: Sequence[Scaling], call: Call) -> Case:
    """The bytes are the first scaling's. Each contender is held to the reference on its own pages."""
    arrays: dict[str, Array] = dict(zip(call.inputs, call.on_device(), strict=True))
    pages = [name for name in arrays if name.endswith("_pages")]

    def job_of(scaling: Scaling) -> Job:
        stored = [jax.jit(scaling.stored)(x) if name in pages else x for name, x in arrays.items()]
        return Job(call.passing(layer=0), stored)

    jobs = {jnp.dtype(x.dtype).name: job_of(x) for x in scalings}
    first, *others = jobs
    contenders: dict[str, Builder] = {
        name.replace("jaxops", f"jaxops {first},"): job for name, job in jobs[first].ours().items()
    }
    contenders |= {f"jaxops {name}*": jobs[name].for_comparison for name in others}
    contenders["jaxops bfloat16*"] = Job(call, list(arrays.values())).for_comparison

    (batch, _, heads, dim), (_, kv_heads, page_size, _) = call.shape("q"), call.shape("k_pages")
    keys = call.shape("indices")[-1] if "indices" in arrays else call.num_keys
    row_bytes = scalings[0].layout(page_size, dim, "cpu").row_bytes
    selected = f"{keys} of " * (keys < call.num_keys)
    return Case(
        f"{batch} x 1 query, {selected}{call.num_keys} tokens, {heads}/{kv_heads} heads, "
        f"D {dim} in {row_bytes} bytes",
        contenders,
        jobs[first].expected,
        tolerance=1e-2,
        bytes=math.prod((len(pages), batch, keys, kv_heads, row_bytes)),
        only_reads=True,
    )


def beside_bfloat16(*scalings: Scaling) -> functools.partial[Case]:
    return functools.partial(decode, scalings)
