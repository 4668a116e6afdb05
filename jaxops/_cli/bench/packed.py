"""The benchmarks of the sparse path on packed rows: a prefill chunk beside decode steps."""

import jax
import numpy as np
from jax import Array

from jaxops._cli.bench.case import Case
from jaxops._cli.bench.job import Job
from jaxops._cli.cases.call import Call


def packed_rows(call: Call) -> Case:
    """Its baseline is the same operator with each query as a sequence of its own, which needs no offsets."""
    args = call.on_device()
    arrays = dict(zip(call.inputs, args, strict=True))
    offsets = np.asarray(arrays["q_offsets"])
    counts = np.diff(offsets)
    sequence = np.repeat(np.arange(len(counts)), counts)
    later = offsets[sequence + 1] - 1 - np.arange(offsets[-1])
    is_indexer = "weights" in arrays

    def compared(*args: Array) -> Array:
        """Of the indexer's results, the scores are compared."""
        return call(*args)[0] if is_indexer else call(*args)

    def one_by_one(arrays: dict[str, Array]) -> Array:
        changed = {name: x[:, None] for name, x in arrays.items() if name in ("q", "weights", "indices")}
        changed["page_table"] = arrays["page_table"][sequence]
        changed["lengths"] = arrays["lengths"][sequence] - (later if is_indexer else 0)
        results = call.operator(**{**call.arguments, **arrays, **changed, "q_offsets": None})
        return jax.tree.leaves(results)[0][:, 0]

    job = Job(compared, args)
    contenders = job.ours() | {"a sequence for each query": job.by(one_by_one, [arrays])}
    _, heads, dim = arrays["q"].shape
    rows = f"{counts[0]} queries beside {len(counts) - 1} x 1"
    sizes = f"{rows}, {arrays['lengths'][0]} tokens, {heads} heads, D {dim}, {arrays['q'].dtype}"
    return Case(sizes, contenders, job.expected, tolerance=2e-2)
