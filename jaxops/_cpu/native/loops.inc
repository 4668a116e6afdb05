// The loops over a part's tiles. kernels.cc includes this file once for each instruction set.

#include "vectors.inc"
#include "tiles.inc"
#include "logits.inc"
#include "latent.inc"

inline void copy_query(const float* query, Layout keys, float* target) {
  for (int64_t c = 0; c < keys.dim; c++) target[loaded_place(keys.format, c)] = query[c];
}

// One step of the online softmax. It turns `logits` into weights, and returns the factor on earlier sums.
INLINE Floats update_softmax(float* logits, Floats& running_max, Floats& denominator) {
  Floats max = running_max;
  for (int i = 0; i < kVectors; i++) max = larger(vector_at(logits + i * kLanes), max);
  if constexpr (kKeys > 1) max = larger(max, rotate<kRows>(max));
  if constexpr (kKeys > 2) max = larger(max, rotate<2 * kRows>(max));
  Floats rescale = exp_of(running_max - max), sum = {};
  for (int i = 0; i < kVectors; i++) {
    Floats& x = vector_at(logits + i * kLanes);
    sum += x = exp_of(x - max);
  }
  running_max = max;
  denominator = denominator * rescale + sum;
  return rescale;
}

inline Attention::Part attend(const Attention& job, Attention::Unit unit, Range range) {
  int64_t rows = unit.queries.size() * job.ratio(), blocks = padded_rows(rows) / kRows;
  bool is_latent = job.is_latent();
  if (is_latent && fills_wide_blocks(rows)) return attend_wide(job, unit, range);
  int64_t dim = job.k.layout.dim;
  Matrix q(blocks * kRows, dim), out(blocks * kRows, job.v.layout.dim);
  Matrix max(blocks, kLanes), denominator(blocks, kLanes);
  for (int64_t row = 0; row < rows; row++) {
    copy_query(job.q + job.place(unit, row) * dim, job.k.layout, q[row]);
  }
  // A finite floor keeps `running_max - max` defined while a row has seen nothing.
  for (int64_t block = 0; block < blocks; block++) vector_at(max[block]) = splat(-FLT_MAX);

  Masks masks(job, unit, blocks * kRows);
  TileStream stream = job.stream(unit, range);
  Reader key_reader(job.k.layout, rows), value_reader(job.v.layout, rows);
  // Each product can prefetch for the other. Then half as much waits in the L1 cache: a fifth faster.
  bool alternates = !is_latent && !key_reader.copies() && job.v.layout.dim == dim &&
                    job.v.layout.format == job.k.layout.format;
  alignas(64) float logits[kTile * kRows];
  Tile tiles[2], *tile = tiles, *next = tiles + 1;
  for (stream.fill(*tile); tile->count; std::swap(tile, next)) {
    stream.fill(*next);
    Operand keys = key_reader.read(tile->keys, next->count ? next->keys : nullptr);
    Operand values = {keys.format, padded_dim(job.v.layout.dim), keys.tokens, nullptr};
    if (!is_latent) values = value_reader.read(tile->values, next->count ? next->values : nullptr);
    if (alternates) values.ahead = std::exchange(keys.ahead, tile->values);
    for (int64_t block = 0; block < blocks; block++) {
      multiply_keys(q[block * kRows], q.stride(), keys, logits);
      scale_logits<kRows>(job, unit.head, logits);
      masks.hide<kRows>(*tile, block * kRows, logits);
      Floats rescale = update_softmax(logits, vector_at(max[block]), vector_at(denominator[block]));
      add_values(logits, tile->count, values, rescale, out[block * kRows], out.stride());
      keys.ahead = values.ahead = nullptr;
    }
  }

  Attention::Part part{std::vector<float>(rows), std::vector<float>(rows), Matrix(rows, job.v.layout.dim)};
  for (int64_t row = 0; row < rows; row++) {
    for (int64_t c = 0; c < job.v.layout.dim; c++) {
      part.out[row][c] = out[row][loaded_place(job.v.layout.format, c)];
    }
    part.max[row] = max[row / kRows][row % kRows];
    for (int key = 0; key < kKeys; key++) {
      part.denominator[row] += denominator[row / kRows][key * kRows + row % kRows];
    }
  }
  return part;
}

// The ranks of `Σ_h weights[h] * relu(q[h] · k[s]) * k_scale[s]` for the positions `s` in `range`.
inline Ranks score(const Indexer& job, int64_t query, Range range) {
  int64_t blocks = padded_rows(job.heads) / kRows, dim = job.k.layout.dim, sequence = query / job.num_queries;
  // A row of padding is not added, since its product with an infinite key is NaN.
  Matrix q(blocks * kRows, dim), weights(blocks, kLanes), is_head(blocks, kLanes);
  for (int64_t head = 0; head < job.heads; head++) {
    copy_query(job.q + (query * job.heads + head) * dim, job.k.layout, q[head]);
    for (int lane = head % kRows; lane < kLanes; lane += kRows) {
      weights[head / kRows][lane] = job.weights[query * job.heads + head];
      is_head[head / kRows][lane] = 1;
    }
  }

  Ranks ranks(range.size(), kHidden);
  const int32_t* table = job.table + sequence * job.table_width;
  bool scaled = job.k_scale.count > 0;  // The stream then finds a key's scale as it would its value.
  const Pages& scales = scaled ? job.k_scale : job.k;
  TileStream stream{job.k, scales, table, nullptr, 0, range.end, range.start, range.end};
  Reader reader(job.k.layout, job.heads);
  Tile tiles[2], *tile = tiles, *next = tiles + 1;
  for (stream.fill(*tile); tile->count; std::swap(tile, next)) {
    stream.fill(*next);
    Operand keys = reader.read(tile->keys, next->count ? next->keys : nullptr);
    alignas(64) float products[kTile * kRows], sums[kTile * kRows] = {};
    for (int64_t block = 0; block < blocks; block++) {
      multiply_keys(q[block * kRows], q.stride(), keys, products);
      for (int i = 0; i < kVectors; i++) {
        Floats x = vector_at(products + i * kLanes);
        Floats term = (x < 0.f ? Floats{} : x) * vector_at(weights[block]);
        vector_at(sums + i * kLanes) += vector_at(is_head[block]) > 0.f ? term : Floats{};
      }
      keys.ahead = nullptr;
    }
    for (int key = 0; key < tile->count; key++) {
      float sum = 0;
      for (int row = 0; row < kRows; row++) sum += sums[key * kRows + row];
      ranks[tile->position[key] - range.start] = rank(scaled ? sum * *(const float*)tile->values[key] : sum);
    }
  }
  return ranks;
}
