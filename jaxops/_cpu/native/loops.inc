// The loops over a part's tiles. kernels.cc includes this file once for each instruction set.

#include "vectors.inc"
#include "tiles.inc"
#include "logits.inc"
#include "wide.inc"

// One step of the online softmax for one vector of a block of `rows` rows, whose logits are `width` apart.
// It turns them into weights, and returns the factor on earlier sums.
template <int rows, int width>
INLINE Floats update_softmax(float* logits, Floats& running_max, Floats& denominator) {
  Floats max = running_max, sum = {};
  for (int i = 0; i < kTile * rows; i += width) max = larger(vector_at(logits + i), max);
  // A vector with more lanes than rows holds several keys, which must agree on each row's maximum.
  if constexpr (rows < kLanes) max = larger(max, rotate<rows>(max));
  if constexpr (2 * rows < kLanes) max = larger(max, rotate<2 * rows>(max));
  for (int i = 0; i < kTile * rows; i += width) {
    Floats& x = vector_at(logits + i);
    sum += x = exp_of(x - max);
  }
  Floats rescale = exp_of(running_max - max);
  running_max = max;
  denominator = denominator * rescale + sum;
  return rescale;
}

// Attention's one loop. `Blocks` holds the unit's rows, in blocks of `kBlockRows`, and does the two products:
//
//     take_sums()               gives the rows' sums. Like the queries, they have their channels as `load` does
//     read(tile, next)          takes a tile's keys and values; the first block's products prefetch `next`
//     multiply(block, logits)   finds `logits[key * kBlockRows + row]`
//     add(block, weights, count, rescale)    rescales the block's sums, and adds `count` weighted values
template <class Blocks>
Attention::Part attend_in(const Attention& job, Attention::Unit unit, Range range) {
  constexpr int kBlockRows = Blocks::kBlockRows, kWidth = std::max(kBlockRows, kLanes);
  int64_t rows = unit.queries.size() * job.ratio(), count = (rows + kBlockRows - 1) / kBlockRows;
  const Pages &k = job.k, &v = job.v;
  int64_t ratio = job.ratio(), all_rows = rows * job.heads_together, all_blocks = count * job.heads_together;
  // Each key head has `count` blocks of its own.
  auto in_blocks = [&](int64_t row) {
    int64_t query = row / ratio / job.heads_together, turn = row / ratio % job.heads_together;
    return turn * count * kBlockRows + query * ratio + row % ratio;
  };
  Matrix q(all_blocks * kBlockRows, k.dim);
  for (int64_t row = 0; row < all_rows; row++) {
    reorder(k.format, job.q + job.place(unit, row) * k.dim, k.dim, q[in_blocks(row)]);
  }
  Blocks blocks(k, v, job.is_latent(), rows, all_blocks, std::move(q));
  Matrix max(all_blocks, kWidth), denominator(all_blocks, kWidth);
  // A finite floor keeps `running_max - max` defined while a row has seen nothing.
  std::fill_n(max[0], all_blocks * max.stride(), -FLT_MAX);

  Masks<kBlockRows> masks(job, unit, count);
  alignas(64) float logits[kTile * kBlockRows];
  for (Range stretch : job.stretches(unit, range)) {
    for (Tiles tiles(job.stream(unit, stretch)); tiles.advance();) {
      const Tile& tile = *tiles.now;
      blocks.read(tile, *tiles.next);
      for (int64_t first = tile.turn * count, block = first; block < first + count; block++) {
        if (masks.misses(tile, block - first)) continue;
        blocks.multiply(block, logits);
        scale_by_token<kBlockRows>(k, tile.keys, logits);
        scale_logits<kBlockRows>(job, unit.head + tile.turn, logits);
        masks.hide(tile, block - first, logits);
        Floats rescale[kWidth / kLanes];
        for (int at = 0; at < kWidth; at += kLanes) {
          rescale[at / kLanes] = update_softmax<kBlockRows, kWidth>(logits + at, vector_at(max[block] + at),
                                                                    vector_at(denominator[block] + at));
        }
        scale_by_token<kBlockRows>(v, tile.values, logits);
        blocks.add(block, logits, tile.count, rescale);
      }
    }
  }

  Matrix sums = blocks.take_sums();
  Attention::Part part{std::vector<float>(all_rows), std::vector<float>(all_rows), Matrix(all_rows, v.dim)};
  for (int64_t row = 0; row < all_rows; row++) {
    int64_t at = in_blocks(row);
    reorder</* back= */ true>(v.format, sums[at], v.dim, part.out[row]);
    part.max[row] = max[at / kBlockRows][at % kBlockRows];
    for (int lane = at % kBlockRows; lane < kWidth; lane += kBlockRows) {
      part.denominator[row] += denominator[at / kBlockRows][lane];
    }
  }
  return part;
}

inline Attention::Part attend(const Attention& job, Attention::Unit unit, Range range) {
  int64_t queries = job.batch_invariant ? 1 : unit.queries.size();
  bool is_wide = fills_wide_blocks(queries * job.ratio());
  return is_wide ? attend_in<WideBlocks>(job, unit, range) : attend_in<NarrowBlocks>(job, unit, range);
}

// The ranks of `Σ_h weights[h] * relu(q[h] · k[s]) * k_scale[s]` for a `range` of positions, or of indices.
inline Ranks score_keys(const Indexer& job, int64_t query, Range range) {
  int64_t blocks = padded_rows(job.heads) / kRows, dim = job.k.dim;
  // A row of padding is not added, since its product with an infinite key is NaN.
  Matrix q(blocks * kRows, dim), weights(blocks, kLanes), is_head(blocks, kLanes);
  for (int64_t head = 0; head < job.heads; head++) {
    reorder(job.k.format, job.q + (query * job.heads + head) * dim, dim, q[head]);
    for (int lane = head % kRows; lane < kLanes; lane += kRows) {
      weights[head / kRows][lane] = job.weights ? job.weights[query * job.heads + head] : 1;
      is_head[head / kRows][lane] = 1;
    }
  }

  Ranks ranks(range.size(), kHidden);
  TileStream stream = job.stream(query, range);
  Floats floor = splat(job.weights ? 0.f : -INFINITY);
  int64_t slot = range.start;
  Reader reader(job.k, job.heads);
  for (Tiles tiles(stream); tiles.advance();) {
    const Tile *tile = tiles.now, *next = tiles.next;
    Operand keys = reader.read(tile->keys, next->count ? next->keys : nullptr);
    alignas(64) float products[kTile * kRows], sums[kTile * kRows] = {};
    for (int64_t block = 0; block < blocks; block++) {
      multiply_keys(q[block * kRows], q.stride(), keys, products);
      for (int i = 0; i < kVectors; i++) {
        Floats x = vector_at(products + i * kLanes);
        Floats term = (x < floor ? floor : x) * vector_at(weights[block]);
        vector_at(sums + i * kLanes) += vector_at(is_head[block]) > 0.f ? term : Floats{};
      }
      keys.ahead = nullptr;
    }
    for (int key = 0; key < tile->count; key++) {
      float sum = 0;
      for (int row = 0; row < kRows; row++) sum += sums[key * kRows + row];
      if (!stream.indices) slot = tile->position[key];
      while (stream.indices && stream.indices[slot] != tile->position[key]) slot++;
      ranks[slot++ - range.start] = rank(sum * job.scale(*tile, key));
    }
  }
  return ranks;
}

// For each block that the `queries` see, and each of them, the best rank of `q · k[s]` for `s` in `range`.
template <class Blocks>
Ranks score_blocks(const Indexer& job, Range queries, Range range) {
  constexpr int kBlockRows = Blocks::kBlockRows;
  int64_t rows = queries.size(), count = (rows + kBlockRows - 1) / kBlockRows;
  const Pages &k = job.k, no_values = {};
  Matrix q(count * kBlockRows, k.dim);
  for (int64_t i = 0; i < rows; i++) reorder(k.format, job.q + (queries.start + i) * k.dim, k.dim, q[i]);
  Blocks blocks(k, no_values, /* is_latent= */ true, rows, count, std::move(q));
  Range seen = hull(job.start, job.end, queries);
  uint32_t size = job.block_size, first = seen.start / size;
  Ranks best(((seen.end - 1) / size + 1 - first) * rows, kHidden);
  alignas(64) float products[kTile * kBlockRows];
  for (Tiles tiles(job.stream(queries.start, range)); tiles.advance();) {
    const Tile* tile = tiles.now;
    blocks.read(*tile, *tiles.next);
    for (int64_t row = 0; row < rows; row += kBlockRows) {
      blocks.multiply(row / kBlockRows, products);
      int live = std::min<int64_t>(rows - row, kBlockRows);
      const int32_t *start = job.start + queries.start + row, *end = job.end + queries.start + row;
      for (int key = 0; key < tile->count; key++) {
        int32_t position = tile->position[key], *__restrict out = &best[(position / size - first) * rows + row];
        float scale = job.scale(*tile, key);
        for (int i = 0; i < live; i++) {
          int32_t found = rank(products[key * kBlockRows + i] * scale);
          out[i] = std::max(out[i], (position >= start[i]) & (position < end[i]) ? found : kHidden);
        }
      }
    }
  }
  return best;
}

inline Ranks score(const Indexer& job, Range queries, Range range) {
  if (!job.block_size) return score_keys(job, queries.start, range);
  bool is_wide = !job.batch_invariant && fills_wide_blocks(queries.size());
  return (is_wide ? score_blocks<WideBlocks> : score_blocks<NarrowBlocks>)(job, queries, range);
}
