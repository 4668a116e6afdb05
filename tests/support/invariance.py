"""One sequence's last queries, in calls that differ in all that `batch_invariant()` says does not matter."""

import dataclasses

import jax
import numpy as np

import jaxops
from tests.support import oracle
from tests.support.oracle import BF16, F32, f64, make_pages, normal


@dataclasses.dataclass
class Sequences:
    """Sequence 1 is the one that is watched. Its last `queries` tokens are the prompt's last chunk."""

    length: int
    queries: int
    heads: tuple = (4, 2)
    dim: int = 64
    page_size: int = 16
    dtype: type = F32
    stored: type | None = None

    def __post_init__(self):
        self.lengths = np.int32([self.length // 3, self.length, self.queries])
        sizes = (self.lengths, self.heads[1], self.page_size, self.dim, self.stored or self.dtype)
        (self.k, self.table), (self.v, _) = make_pages(*sizes, seed=1), make_pages(*sizes, seed=2)
        self.q = normal(3, (3, self.queries, self.heads[0], self.dim), self.dtype)

    def forms(self, call, per_query, packed=True):
        """Yields the results for the watched queries: in a padded batch, one by one, and packed.

        `call(q, table, lengths, *per_query, **keywords)` runs the operator.
        """
        arrays = (self.q, *per_query)
        yield [x[1] for x in call(arrays[0], self.table, self.lengths, *arrays[1:])]

        narrow = self.table[1:2, : -(-self.length // self.page_size)]
        alone = []
        for i in self.watched:
            q, *others = (x[1:2, i : i + 1] for x in arrays)
            alone.append(call(q, narrow, np.int32([self.length - self.queries + i + 1]), *others))
        yield [np.concatenate(x)[:, 0] for x in zip(*alone, strict=True)]

        if packed:  # The sequence's rows follow three of another's, in a far wider table.
            wide = np.pad(self.table[[0, 1]], [(0, 0), (0, 2 * self.table.shape[1])], constant_values=-1)
            q, *others = (np.concatenate([x[0, :3], x[1]]) for x in arrays)
            offsets = np.int32([0, 3, len(q)])
            yield [x[3:] for x in call(q, wide, self.lengths[:2], *others, q_offsets=offsets)]

    @property
    def watched(self):
        return [0, self.queries // 2, self.queries - 1]

    def same_bits(self, call, *per_query, packed=True):
        """Returns whether all forms agree, and the padded batch's results."""
        whole, alone, *others = jax.device_get(list(self.forms(call, per_query, packed)))
        pairs = [(x[self.watched], y) for x, y in zip(whole, alone, strict=True)]
        pairs += [pair for other in others for pair in zip(whole, other, strict=True)]
        return all(x.tobytes() == y.tobytes() for x, y in pairs), whole

    def keys(self, pages):
        """The watched sequence's, `[length, G, D]`."""
        return oracle.paged_cache_load(pages, self.table[1:2], [self.length], self.length)[0]

    @property
    def tolerance(self):
        return 2e-2 if self.dtype == BF16 else 2e-4

    def attention_agrees(self, latent=False, packed=True, **options):
        v = self.dim // 2 if latent else self.v

        def call(q, table, lengths, **keywords):
            return jaxops.paged_attention(
                q, self.k, v, table, lengths, return_lse=True, **options, **keywords
            )

        agrees, got = self.same_bits(call, packed=packed)
        want = oracle.paged_attention(self.q[1:2], self.k, v, self.table[1:2], [self.length], **options)
        for x, y in zip(got, want, strict=True):
            np.testing.assert_allclose(f64(x), y[0], self.tolerance, self.tolerance, equal_nan=False)
        return agrees

    def sparse_attention_agrees(self, slots, block_size=1, packed=True):
        blocks = (self.length - self.queries) // block_size
        indices = np.random.default_rng(0).integers(-1, blocks, (3, self.queries, slots), np.int32)
        indices[[0, 2]] = 0

        def call(q, table, lengths, indices, **keywords):
            return jaxops.paged_sparse_attention(
                q, self.k, self.v, table, lengths, indices, block_size=block_size, return_lse=True, **keywords
            )

        agrees, (out, _) = self.same_bits(call, indices, packed=packed)
        listed = (indices[1, -1, indices[1, -1] >= 0, None] * block_size + np.arange(block_size)).ravel()
        want, _ = oracle.attend(self.q[1, -1], self.keys(self.k)[listed], self.keys(self.v)[listed])
        np.testing.assert_allclose(f64(out[-1]), want, self.tolerance, self.tolerance, equal_nan=False)
        return agrees

    def indexer_agrees(self, top_k, candidates=0, packed=True, **options):
        weights = normal(4, self.q.shape[:3])
        blocks = np.argsort(normal(5, (3, self.queries, (self.length - self.queries) // 4)))[..., :candidates]

        def call(q, table, lengths, weights, blocks, **keywords):
            keywords |= dict(candidates=blocks, block_size=4) if candidates else {}
            return jaxops.paged_lightning_indexer(
                q, self.k, weights, table, lengths, top_k=top_k, **options, **keywords
            )

        agrees, (scores, indices) = self.same_bits(call, weights, blocks, packed=packed)
        products = self.keys(self.k)[indices[-1], 0] @ f64(self.q[1, -1]).T
        np.testing.assert_allclose(scores[-1], products.clip(0) @ weights[1, -1], atol=2e-3, equal_nan=False)
        return agrees

    def block_indexer_agrees(self, top_k, packed=True):
        def call(q, table, lengths, **keywords):
            return jaxops.paged_block_indexer(
                q, self.k, table, lengths, block_size=16, top_k=top_k, **keywords
            )

        agrees, (scores, blocks) = self.same_bits(call, packed=packed)
        products = self.keys(self.k)[:, 0] @ f64(self.q[1, -1, 0])
        want = [products[16 * block : 16 * block + 16].max() for block in blocks[-1, 0]]
        np.testing.assert_allclose(scores[-1, 0], want, atol=2e-3, equal_nan=False)
        return agrees
