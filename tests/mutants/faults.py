"""One fault for each kernel's main loop. Each is right on the loop's first trip, and wrong on a later one.

A few more are in the code that shards a call and names its results, in the scales and in the servers' call.
"""

from typing import NamedTuple


class Fault(NamedTuple):
    suite: str
    """The operator whose default tests must notice it."""
    file: str
    """In the back end's folder of `pallas_kernels`."""
    right: str
    wrong: str
    portable: bool = False
    """Whether the file is a portable kernel's, whose tests have that name and not the back end's."""

    def path(self, backend):
        return f"pallas_kernels/{backend}/{self.file}"

    def tests(self, backend):
        """The arguments that make pytest run those that must notice it."""
        chosen = f"{'[portable' if self.portable else backend} and test_{self.suite}"
        suites = [f"tests/ops/test_{self.suite}.py", "tests/ops/test_shipped_configs.py"]
        return ["-m", "kernel", "-k", chosen, *suites]


class TransformFault(NamedTuple):
    suite: str
    """The file of `tests/transforms` that must notice it."""
    test: str
    """Part of the name of the test there."""
    file: str
    """In `jaxops`."""
    right: str
    wrong: str

    def path(self, _):
        return f"jaxops/{self.file}"

    def tests(self, _):
        return ["-k", self.test, f"tests/transforms/test_{self.suite}.py"]


class OperatorFault(TransformFault):
    """The same, with its `suite` in `tests/ops`."""

    def tests(self, _):
        return ["-m", "not kernel", "-k", self.test, f"tests/ops/test_{self.suite}.py"]


class CacheFault(TransformFault):
    """The same, with its `suite` in `tests/caches`."""

    def tests(self, _):
        return ["-k", self.test, f"tests/caches/test_{self.suite}.py"]


GPU = {
    "paged_attention": Fault(
        "paged_attention",
        "flash/ranges/rows.py",
        "first = self.work.first_slot(step)",
        "first = self.work.first_slot(step * 0)",
    ),
    "paged_attention_portable": Fault(
        "paged_attention",
        "flash/ranges/block.py",
        "found = self.look_up(tile)",
        "found = self.look_up(tile * 0)",
        portable=True,
    ),
    # The one barrier that only the interpreter reaches, and so not the PTX machine.
    "sparse_attention_grad_items": Fault(
        "sparse_attention", "sparse/sparse_attention_grad.py", ", between=of(jnp.int32(0)).meet", ""
    ),
    "tile_ring": Fault(
        "paged_attention",
        "lib/tile_ring.py",
        "landed = self.buffers.landing[index].at[rem(tile, self.shape.stages)]",
        "landed = self.buffers.landing[index].at[0]",
        portable=True,
    ),
    "index_scores_portable": Fault(
        "lightning_indexer",
        "indexer/score_block.py",
        "rows(self.look_up(step),",
        "rows(self.look_up(step * 0),",
        portable=True,
    ),
    "sparse_attention_portable": Fault(
        "sparse_attention",
        "flash/portable.py",
        "source.load_slots(tile, self.block_kv)",
        "source.load_slots(tile * 0, self.block_kv)",
        portable=True,
    ),
    "latent_attention": Fault(
        "latent_and_tree_attention",
        "flash/ranges/block.py",
        "self.is_live(tile, found, key)",
        "self.is_live(0, found, key)",
    ),
    "merge_splits": Fault(
        "paged_attention",
        "flash/ranges/merge_splits.py",
        "step * in_flight + i",
        "step * 0 + i",
        portable=True,
    ),
    "splits": Fault(
        "paged_attention", "flash/ranges/splits.py", "job + 1, jnp.int32(0),", "job + 1, jnp.int32(1),"
    ),
    "paged_cache_load": Fault(
        "paged_cache", "cache/paged_cache_load.py", "find_page(self.first + start)", "find_page(self.first)"
    ),
    "paged_cache_store": Fault(
        "paged_cache", "cache/paged_cache_store.py", "block * block_tokens + i", "block * 0 + i"
    ),
    "kv_cache_shift": Fault("kv_cache", "cache/kv_cache_shift.py", "(tile - first) * tile_width", "tile * 0"),
    "quant_rms_norm": Fault(
        "quant_rms_norm",
        "norm.py",
        "self.refs.waiting.at[:, pl.ds(i * _CHUNK, _CHUNK)]",
        "self.refs.waiting.at[:, pl.ds(0, _CHUNK)]",
    ),
    "quant_rms_norm_bands": Fault("quant_rms_norm", "norm.py", "band(i + 1)", "band(first + 1)"),
    "sum": Fault("sum", "sum.py", "place, tile, step, wide", "place, tile, split * per_split, wide"),
    "top_k": Fault(
        "top_k", "top_k/entries.py", "jnp.minimum(tile + 1, num_tiles - 1)", "jnp.minimum(1, num_tiles - 1)"
    ),
    "merge_sort": Fault("top_k", "top_k/merge_sort.py", "half = length << level", "half = length << 0"),
    "index_scores": Fault(
        "lightning_indexer",
        "indexer/score_block.py",
        "self.first_tile + step, table",
        "self.first_tile + step % self.tiling.stages, table",
    ),
    "block_scores": Fault(
        "block_indexer", "indexer/block_indexer.py", "(block.first_tile + step) *", "block.first_tile *"
    ),
    "listed_scores": Fault("second_stage", "indexer/listed_keys.py", "first_tile + step", "first_tile"),
    "lightning_indexer_grad": Fault(
        "lightning_indexer_grad",
        "indexer/gradient_block.py",
        "self.load_slots(tile + 2)",
        "self.load_slots(2)",
    ),
    "lightning_indexer_sizes": Fault(
        "lightning_indexer_grad", "indexer/gradient_block.py", "pl.ds(tile * SLOTS, SLOTS)", "pl.ds(0, SLOTS)"
    ),
    "sparse_attention": Fault(
        "sparse_attention",
        "lib/copy_pipeline.py",
        "look_up(n + 1)",
        "look_up(n * 0 + 1)",
    ),
    "paged_sparse_attention": Fault(
        "paged_sparse_attention", "flash/gatherer.py", "zip(raw_of(tile),", "zip(raw_of(0),"
    ),
    "sparse_attention_grad": Fault(
        "sparse_attention", "sparse/gradient_block.py", "work.load_slots(tile + 1)", "work.load_slots(1)"
    ),
    "block_forward": Fault(
        "block_selection",
        "sparse/block_forward.py",
        "work.first_rows(tile)",
        "work.first_rows(tile * 0)",
    ),
    "block_slots": Fault(
        "block_selection", "sparse/piece_work.py", "word = words[div(first, WORD)]", "word = words[0]"
    ),
    "block_owners": Fault(
        "block_selection",
        "sparse/piece_work.py",
        "owners[(*self.list_place, tile)]",
        "owners[(*self.list_place, 0)]",
    ),
    "sparse_attention_survey": Fault(
        "key_offsets", "sparse/survey.py", "work.load_slots(tile + 1)", "work.load_slots(1)"
    ),
    "attention_mass": Fault(
        "indexer_loss",
        "sparse/indexer_kl_loss.py",
        "rem(step, self.tiling.pieces) * self.tiling.width",
        "step * 0",
    ),
    "dense_lse": Fault(
        "indexer_loss", "sparse/indexer_warmup_loss.py", "lambda i: i * width", "lambda i: i * 0"
    ),
    "dense_sums": Fault(
        "indexer_loss",
        "sparse/indexer_warmup_loss.py",
        "per_head_ref.at[sequence, head, _tile(tile)]",
        "per_head_ref.at[sequence, head % stream.ratio, _tile(tile)]",
    ),
    "dense_dq": Fault(
        "indexer_loss",
        "sparse/indexer_warmup_loss.py",
        "dy_ref.at[sequence, _tile(tile), _tile(key_tile)]",
        "dy_ref.at[sequence, _tile(tile), _tile(0)]",
    ),
    "dense_dk": Fault(
        "indexer_loss", "sparse/indexer_warmup_loss.py", "tile = split + i * splits", "tile = split"
    ),
    "second_warpgroup": Fault(
        "indexer_loss", "sparse/tile_stream.py", "self.own(key_block))]", "self.own(key_block) & -2)]"
    ),
    "range_dq": Fault(
        "range_attention", "range_attention/passes.py", "(self.first_tile + step) *", "self.first_tile *"
    ),
    "range_dk": Fault(
        "range_attention", "range_attention/passes.py", "ratio + rem(count, ratio)", "ratio + rem(0, ratio)"
    ),
}

TPU = {
    "paged_attention": Fault(
        "paged_attention",
        "attention/paged_attention.py",
        "has_landed, block * blocking.tokens",
        "has_landed, first * blocking.tokens",
    ),
    "paged_cache_load": Fault(
        "paged_cache", "cache/paged_cache_load.py", "pl.program_id(2) * pieces + i", "i"
    ),
    "paged_cache_store": Fault(
        "paged_cache", "cache/paged_cache_store.py", "(step * step_windows + i) * 4", "i * 4"
    ),
    "kv_cache_shift": Fault(
        "kv_cache", "cache/kv_cache_shift.py", "first_row + row < new_rows", "row < new_rows"
    ),
    "quant_rms_norm": Fault("quant_rms_norm", "norm.py", "scale_ref[i] =", "scale_ref[0] ="),
    "sum": Fault("sum", "sum.py", "axes[a].size - i * block[a]", "axes[a].size - i * 0"),
    "top_k": Fault("top_k", "top_k/selection.py", "pl.ds(step * count, count)", "pl.ds(0, count)"),
    "index_scores": Fault(
        "paged_lightning_indexer", "indexer/scores.py", "block * tiling.pieces + i", "block * tiling.pieces"
    ),
    "block_scores": Fault("block_indexer", "indexer/block_indexer.py", "key = block *", "key = 0 *"),
    "listed_scores": Fault("second_stage", "indexer/listed_keys.py", "pl.ds(tile, 1)", "pl.ds(0, 1)"),
    "lightning_indexer_grad": Fault(
        "lightning_indexer_grad",
        "indexer/lightning_indexer_grad.py",
        "refs.rows[0, start + j]",
        "refs.rows[0, start]",
    ),
    "sparse_attention": Fault(
        "sparse_attention",
        "sparse/resident_rows.py",
        "tokens[0, first + slot]",
        "tokens[0, first + slots[0]]",
    ),
    "paged_sparse_attention": Fault(
        "paged_sparse_attention", "sparse/fetched_rows.py", "tile * size + i", "i"
    ),
    "scaled_rows": Fault("scaled_rows", "lib/scaled_rows.py", "4 * div(channel,", "0 * div(channel,"),
    "sparse_attention_grad": Fault(
        "sparse_attention",
        "sparse/resident_rows.py",
        "+ self.buffer[slot] for",
        "+ self.buffer[places[0][0]] for",
    ),
    "block_marks": Fault(
        "block_selection",
        "sparse/fetched_rows.py",
        "marks = self.lists.marks[pl.ds(tile, 1)]",
        "marks = self.lists.marks[pl.ds(0, 1)]",
    ),
    "sparse_attention_excess": Fault(
        "key_offsets", "sparse/sparse_attention_grad.py", "return excess + (weights", "return (weights"
    ),
    "range_attention": Fault(
        "range_attention",
        "range_attention/forward.py",
        "accumulator_ref[...] * update.rescale +",
        "accumulator_ref[...] +",
    ),
    "range_attention_dq": Fault(
        "range_attention",
        "range_attention/backward.py",
        "accumulator_ref[...] += dq",
        "accumulator_ref[...] = dq",
    ),
    "range_attention_dk": Fault("range_attention", "range_attention/backward.py", "1] += dk", "1] = dk"),
    "range_attention_excess": Fault(
        "range_attention", "range_attention/backward.py", "excess_ref[...] += ", "excess_ref[...] = "
    ),
    "attention_mass": Fault(
        "indexer_loss", "sparse/indexer_kl_loss.py", "logits_ref[tile] - lse", "logits_ref[0] - lse"
    ),
    "dense_lse": Fault("indexer_loss", "sparse/indexer_warmup_loss.py", "tiles.first_key + lax", "lax"),
    "dense_sums": Fault(
        "indexer_loss", "sparse/indexer_warmup_loss.py", "sums_ref[...] += (", "sums_ref[...] = ("
    ),
    "dense_dq": Fault("indexer_loss", "sparse/indexer_warmup_loss.py", "u_ref[...] += ", "u_ref[...] = "),
    "dense_dk": Fault("indexer_loss", "sparse/indexer_warmup_loss.py", "dk_ref[...] += ", "dk_ref[...] = "),
}

TRANSFORMS = {
    "selection_name": TransformFault(
        "checkpoint_names",
        "frozen",
        "_ops/indexer/lightning.py",
        "checkpoint_name(found, SELECTION)",
        "found",
    ),
    "loss_name": TransformFault(
        "checkpoint_names", "each_saved", "_ops/sparse/warmup_loss.py", "(args)), LOSS)", "(args)), '')"
    ),
    "reduce_scatter": TransformFault(
        "context_parallel",
        "need_not_be_sharded",
        "_parallel/partition.py",
        "() if model is None else self.positions[model]",
        "()",
    ),
    "ring_hops": TransformFault(
        "ring",
        "packed_documents",
        "_ops/range_attention/ring.py",
        "(ring.place - hop) %",
        "(ring.place + hop) %",
    ),
    "ring_offsets": TransformFault(
        "ring",
        "beside_offsets",
        "_ops/range_attention/ring.py",
        "if args.q.dtype == jnp.float32:",
        "if True:",
    ),
    "halo_pieces": TransformFault(
        "ring", "only_the_keys", "_ops/range_attention/halo.py", "[*reversed(fetched), x]", "[*fetched, x]"
    ),
    "sum_over_heads": TransformFault(
        "context_parallel", "any_sharding", "_core/warmup.py", "args.head_shards.attention)", "())"
    ),
    "shift_over_heads": TransformFault(
        "context_parallel", "any_sharding", "_core/divergence.py", "jax.lax.pmax(shift, shards)", "shift"
    ),
    "sink_on_every_device": TransformFault(
        "pages_by_position", "dense", "_parallel/by_position.py", "share.first_slot == 0", "True"
    ),
    "tree_by_position": TransformFault(
        "pages_by_position", "dense", "_parallel/by_position.py", "share.to_positions(columns)", "columns"
    ),
    "range_by_position": TransformFault(
        "pages_by_position", "sparse", "_parallel/page_share.py", "slot - self.first_slot, 0", "slot, 0"
    ),
    "ties_between_devices": TransformFault(
        "pages_by_position",
        "is_exact",
        "_parallel/by_position.py",
        "(order, indices, scores), num_keys=2",
        "(order, indices, scores), num_keys=1",
    ),
    "block_on_two_devices": TransformFault(
        "pages_by_position", "of_blocks", "_parallel/by_position.py", "units.size < block_size", "False"
    ),
}

SERVING = {
    "one_scale_for_all_blocks": CacheFault(
        "scaled_caches",
        "rounds_each_block",
        "_core/scaled_rows.py",
        "scales = jnp.maximum(scales, ",
        "scales = jnp.maximum(scales.max(-2, keepdims=True) + 0 * scales, ",
    ),
    "scale_of_a_row_of_zeros": CacheFault(
        "scaled_caches", "rounds_each_block", "_core/scaled_rows.py", "jnp.finfo(jnp.float32).tiny", "0"
    ),
    "values_take_the_keys_scales": OperatorFault(
        "scaled_rows",
        "test_attention",
        "_xla/paged_attention.py",
        "gather(args.v, args.v_scales)",
        "gather(args.v, args.k_scales)",
    ),
    "servers_values_are_keys": OperatorFault(
        "servers_call", "recorded", "_core/fused_pool.py", "first_lane=keys.lanes // 2", "first_lane=0"
    ),
    "servers_store_late": OperatorFault(
        "servers_call", "recorded", "compat/_servers.py", "lengths - counts, -1)", "lengths - 1, -1)"
    ),
    "servers_miss_a_bad_page": OperatorFault(
        "servers_call", "a_bad_value", "compat/_servers.py", "(table < rules.pages)", "(table <= rules.pages)"
    ),
}

GROUPS = {"gpu": GPU, "tpu": TPU, "transforms": TRANSFORMS, "serving": SERVING}
FAULTS = {f"{group}/{name}": x for group, faults in GROUPS.items() for name, x in faults.items()}
