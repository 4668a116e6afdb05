// Attention over pages, dense or sparse: how it is divided, and how its parts are joined.
//
// A unit is a group of one sequence's queries and key heads, so each key is read once for all their rows.
// Its parts each run FlashAttention's online softmax (Dao et al., arXiv:2205.14135) and are merged by their
// maxima, as in Flash-Decoding. With few rows the roofline is the memory's bandwidth. Parts and tiles are cut
// at fixed positions, so the order of a row's sums does not depend on the other rows.
#pragma once

#include <cfloat>
#include <cmath>

#include "tasks.h"

namespace jaxops {

// Which rows of a step of draft tokens each query sees. It hides positions within the query's range.
struct Tree {
  const bool* mask = nullptr;           // [B, T, T], or null if the step is no tree.
  const int32_t* step_start = nullptr;  // [B]: the position of the step's first row.
};

struct Attention {
  // For each row, the softmax over some of its keys. `out` is not yet divided by `denominator`.
  struct Part {
    std::vector<float> max, denominator;
    Matrix out;
  };
  // Its rows are the heads of its first query that read its key heads, from `head`, then those of the next.
  struct Unit {
    int64_t sequence, head;
    Range queries;  // They are numbered through the batch.
  };

  Pages k, v;
  const float* q;                 // [B, T, H, D]
  const int32_t* table;           // [B, table_width]
  const int32_t *start, *end;     // [B, T]: the positions that a query sees.
  const int32_t* indices;         // [B, T, slots], or null if it sees them all.
  Tree tree;
  const float *logit_scale, *v_scale;  // [G]
  const float* sinks;             // [H]
  float *out, *lse;               // [B, T, H, Dv] and [B, T, H]
  int64_t batch, num_queries, heads, table_width, slots;
  int heads_together;             // The key heads of a unit.
  float soft_cap;                 // 0 for none.
  bool batch_invariant;           // Whether the kind of block must not follow the number of queries.
  Part (*attend)(const Attention&, Unit, Range);

  int64_t ratio() const { return heads / k.heads; }
  // A unit's queries and sums stay in the L2 cache.
  int64_t most_rows() const { return std::clamp<int64_t>((1 << 16) / (k.dim + v.dim), 64, 256); }
  int64_t block_q() const { return indices ? 1 : std::clamp<int64_t>(most_rows() / ratio(), 1, num_queries); }
  int64_t blocks() const { return (num_queries + block_q() - 1) / block_q(); }
  int64_t units() const { return batch * k.heads / heads_together * blocks(); }
  int64_t work_per_key() const {
    return std::max<int64_t>(block_q() * ratio(), 8) * heads_together * k.dim * 2;
  }

  // From 16 parts on, each doubling of the position adds eight. Many queries make enough units with fewer.
  int64_t part_end(Range, int64_t start) const {
    int64_t size = kLeastPartKeys * (batch_invariant || indices ? 1 : std::min<int64_t>(blocks(), 4));
    while (16 * size <= start) size *= 2;
    return (start / size + 1) * size;
  }

  Unit unit(int64_t index) const {
    int64_t head = index / blocks() * heads_together, first = index % blocks() * block_q();
    int64_t sequence = head / k.heads, origin = sequence * num_queries;
    return {sequence, head % k.heads, {origin + first, origin + std::min(first + block_q(), num_queries)}};
  }

  // A row's place in `q`, `out` and `lse`.
  int64_t place(const Unit& unit, int64_t row) const {
    int64_t width = ratio() * heads_together;
    return (unit.queries.start + row / width) * heads + unit.head * ratio() + row % width;
  }

  // Whether the values are the keys' first channels.
  bool is_latent() const {
    return v.data == k.data && v.scales == k.scales && v.scale_block == k.scale_block && v.format == k.format &&
           v.token_bytes == k.token_bytes && v.dim <= k.dim;
  }

  TileStream stream(const Unit& unit, Range range) const {
    const int32_t* own = indices ? indices + unit.queries.start * slots : nullptr;
    int64_t length = indices ? end[unit.queries.start] : range.end;
    return {.keys = k, .values = v, .table = table + unit.sequence * table_width, .indices = own,
            .head = unit.head, .length = length, .next = range.start, .end = range.end,
            .heads = heads_together, .aligned = !indices};
  }

  Range keys(int64_t index) const { return indices ? Range{0, slots} : hull(start, end, unit(index).queries); }

  // The stretches of `range` that some query sees. A key between them may hold anything, NaN too.
  std::vector<Range> stretches(const Unit& unit, Range range) const {
    if (indices) return {range};
    std::vector<Range> seen, joined;
    for (int64_t query = unit.queries.start; query < unit.queries.end; query++) {
      seen.push_back({std::max<int64_t>(start[query], range.start), std::min<int64_t>(end[query], range.end)});
    }
    std::sort(seen.begin(), seen.end(), [](Range a, Range b) { return a.start < b.start; });
    for (Range next : seen) {
      if (joined.empty() || joined.back().end < next.start) joined.push_back(next);
      joined.back().end = std::max(joined.back().end, next.end);
    }
    return joined;
  }

  Part work(int64_t index, Range keys) const {
    Unit live = unit(index);
    while (live.queries.size() && start[live.queries.end - 1] >= end[live.queries.end - 1]) {
      live.queries.end--;
    }
    return live.queries.size() ? attend(*this, live, keys) : Part{};
  }

  void finish(int64_t index, std::vector<Part>& parts) const {
    Unit whole = unit(index);
    int64_t dim = v.dim, live_rows = parts[0].max.size();
    for (int64_t row = 0; row < whole.queries.size() * ratio() * heads_together; row++) {
      int64_t at = place(whole, row);
      float* result = out + at * dim;
      float sink = sinks[at % heads], max = std::max(sink, -FLT_MAX), weight = 0;
      std::fill_n(result, dim, 0.f);
      lse[at] = sink;
      if (row >= live_rows) continue;

      bool has_keys = false;
      for (Part& part : parts) {
        max = std::max(max, part.max[row]);
        has_keys |= part.denominator[row] != 0;
      }
      if (!has_keys) continue;
      for (Part& part : parts) weight += part.denominator[row] * std::exp(part.max[row] - max);
      weight += std::exp(sink - max);
      lse[at] = max + std::log(weight);
      for (Part& part : parts) {
        if (part.denominator[row] == 0) continue;
        float share = std::exp(part.max[row] - max) / weight * v_scale[at % heads / ratio()] * v.gain();
        const float* partial = part.out[row];
        for (int64_t i = 0; i < dim; i++) result[i] += share * partial[i];
      }
    }
  }
};

}  // namespace jaxops
