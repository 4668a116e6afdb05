"""What the operators that read pages share: where a step's keys are, and which of them each query sees."""

from typing import NamedTuple, Unpack

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxops._core.args.record import Record
from jaxops._core.pool import Pages, Pool
from jaxops._dispatch import checks
from jaxops._ops.attention.tree import Branches, as_tree_mask, check_fits, within_window
from jaxops._ops.masks import MaskKeywords, Masks, Rows, as_masks, clamp_lengths


class Visible(NamedTuple):
    """A `Step` with its values in range, and its masks as each query's range of keys."""

    layer: Array
    page_table: Array
    lengths: Array
    q_lengths: Array
    starts: Array | None
    """Each sequence's first row, if the queries are packed."""
    rows: Rows
    start: Array
    """`[B, T]` or `[tokens]`. In a tree, the range holds the step's rows that `tree_mask` then hides."""
    end: Array
    tree_mask: Array | None
    """`[B, T, T]`, without the padding and what the window hides."""

    @property
    def branches(self) -> Branches:
        assert self.tree_mask is not None
        return Branches.of(self.tree_mask, self.rows)


class Step(Record):
    """A call's arguments, with their shapes checked."""

    layer: Array | None
    page_table: Array
    lengths: Array
    q_lengths: Array | None
    q_offsets: Array | None
    tree_mask: Array | None
    masks: Masks

    def visible(self, q: Array, k: Pool) -> Visible:
        """Brings the values into range, so that no kernel can leave a buffer, and applies the masks."""
        sequences, width = self.page_table.shape
        layer, exists = checks.clamp_layer(self.layer, k.shape[0])
        lengths = checks.clamp_counts("lengths", self.lengths, sequences, width * k.layout.page_size)
        lengths = jnp.where(exists, lengths, 0)
        page_table = checks.check_page_ids(self.page_table, k.pages, k.layout.page_size, 0, lengths)
        if self.q_offsets is None:
            starts, q_lengths = None, clamp_lengths("q_lengths", self.q_lengths, q)
            rows = Rows.padded(q.shape[1], q_lengths, lengths)
        else:
            starts, q_lengths = checks.clamp_offsets("q_offsets", self.q_offsets, len(q))
            if self.tree_mask is not None:  # Queries that the mask has no room for count as padding.
                excess = jnp.maximum(check_fits(q_lengths, self.tree_mask) - self.tree_mask.shape[1], 0)
                lengths, q_lengths = jnp.maximum(lengths - excess, 0), q_lengths - excess
            rows = Rows.packed(len(q), starts, q_lengths, lengths)
        return Visible(layer, page_table, lengths, q_lengths, starts, rows, *self._masked(rows, q_lengths))

    def _masked(self, rows: Rows, q_lengths: Array) -> tuple[Array, Array, Array | None]:
        masks = self.masks
        if self.tree_mask is None:
            return *masks.ranges_of(rows), None
        tree_mask, depths = within_window(self.tree_mask, q_lengths, masks.window)
        start = jnp.int32(0)
        if depths is not None and masks.window is not None:
            start = jnp.maximum(rows.step_start + jnp.minimum(rows.own(depths) + 1 - masks.window, 0), 0)
        return *masks.limited(rows, start, rows.k_length), tree_mask


def as_step(
    q: Array,
    k_pages: Pages,
    layer: Array | None,
    page_table: ArrayLike,
    lengths: ArrayLike,
    *,
    q_lengths: ArrayLike | None,
    q_offsets: ArrayLike | None,
    tree_mask: ArrayLike | None,
    causal: object,
    **given: Unpack[MaskKeywords],
) -> Step:
    """`q`, `k_pages` and `layer` have been checked, but for the rank of `q`."""
    table, source = checks.as_page_table(page_table)
    stored = checks.as_per_sequence("lengths", lengths, len(table), source)
    counts, offsets = checks.as_rows("q", q, "H", "q_lengths", q_lengths, q_offsets, len(table), source)
    masks = as_masks(q.shape[:-2], causal, **given)
    tree = as_tree_mask(tree_mask, q, len(table), masks)
    if masks.q_positions is None:
        if masks.causal and masks.compression > 1:
            raise ValueError(
                f"compression is {masks.compression}, so lengths counts keys and not tokens, and does not "
                "say where the queries stand; pass q_positions"
            )
        if masks.window is not None and masks.window >= table.shape[1] * k_pages.shape[-2]:
            masks = masks.replace(window=None)
    return Step(layer, table, stored, counts, offsets, tree, masks)
