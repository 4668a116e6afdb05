// Exact top-k, and the indexers' scores: the lightning indexer's (DeepSeek-V3.2, arXiv:2512.02556) and blocks'.
//
// A unit is one row. Its parts rank their entries, and a histogram of the ranks' high bits then leaves few
// candidates to compare. With few heads the indexer's roofline is the memory's bandwidth.
#pragma once

#include <cmath>
#include <functional>

#include "tasks.h"

namespace jaxops {

// The order of `_core/ranks.py`: -0 equals +0, every NaN is above inf, and `kHidden` is below -inf.
constexpr int32_t kNanRank = 0x7FC00000, kHidden = -kNanRank;

inline int32_t rank(int32_t bits) {
  int32_t magnitude = bits & 0x7FFFFFFF;
  return magnitude > 0x7F800000 ? kNanRank : bits < 0 ? -magnitude : magnitude;
}

inline int32_t rank(float x) {
  int32_t bits;
  std::memcpy(&bits, &x, 4);
  return rank(bits);
}

inline float unrank(int32_t rank) {
  int32_t bits = rank < 0 ? -rank | INT32_MIN : rank;
  float x;
  std::memcpy(&x, &bits, 4);
  return x;
}

using Ranks = std::vector<int32_t>;

struct Selection {
  int64_t k;
  bool sorted;
  float* values;     // [rows, k]
  int32_t* indices;  // [rows, k]

  // `parts` are the ranks of the row's entries from `origin` on.
  void select(int64_t row, int64_t origin, const std::vector<Ranks>& parts) const {
    auto [floor, count] = lowest_candidate(parts);
    // A candidate is its rank and then its inverted index, so that ties go to the lower index.
    std::vector<int64_t> best(count + 1);
    int64_t* last = best.data();
    for (const Ranks& ranks : parts) {
      for (int32_t rank : ranks) {
        *last = rank * (int64_t{1} << 32) + uint32_t(~origin++);
        last += rank >= floor;
      }
    }
    best.resize(last - best.data());
    if (int64_t(best.size()) > k) {
      std::vector<int64_t> order = best;
      std::nth_element(order.begin(), order.begin() + (k - 1), order.end(), std::greater<>());
      auto loses = [least = order[k - 1]](int64_t candidate) { return candidate < least; };
      best.erase(std::remove_if(best.begin(), best.end(), loses), best.end());
    }
    if (sorted) std::sort(best.begin(), best.end(), std::greater<>());
    for (int64_t i = 0; i < k; i++) {
      bool filled = i < int64_t(best.size());
      values[row * k + i] = filled ? unrank(best[i] >> 32) : -INFINITY;
      indices[row * k + i] = filled ? ~int32_t(best[i]) : -1;
    }
  }

  // A rank that no winner is below, and a bound on the number of entries that reach it.
  std::pair<int32_t, int64_t> lowest_candidate(const std::vector<Ranks>& parts) const {
    constexpr int kShift = 20, kBins = 1 << (32 - kShift);
    int64_t count = 0;
    for (const Ranks& ranks : parts) count += ranks.size();
    if (count <= std::max<int64_t>(k, kBins / 16)) return {kHidden + 1, count};
    uint32_t histogram[kBins] = {};
    for (const Ranks& ranks : parts) {
      for (int32_t rank : ranks) histogram[(rank >> kShift) + kBins / 2]++;
    }
    int bin = kBins;
    for (count = 0; count < k;) count += histogram[--bin];
    return {std::max((bin - kBins / 2) * (1 << kShift), kHidden + 1), count};
  }
};

struct TopK {
  using Part = Ranks;

  const int32_t* x;       // [rows, width]: the bits of floats, or with `ranges` ranks.
  const int32_t* ranges;  // [2, rows]
  int64_t rows, width;
  Selection selection;

  int64_t units() const { return rows; }
  int64_t part_end(Range keys, int64_t) const { return keys.end; }
  int64_t work_per_key() const { return 64; }
  Range keys(int64_t row) const { return ranges ? Range{ranges[row], ranges[rows + row]} : Range{0, width}; }

  Part work(int64_t row, Range keys) const {
    Ranks ranks(x + row * width + keys.start, x + row * width + keys.end);
    if (!ranges) std::transform(ranks.begin(), ranks.end(), ranks.begin(), [](int32_t x) { return rank(x); });
    return ranks;
  }

  void finish(int64_t row, std::vector<Part>& parts) const { selection.select(row, keys(row).start, parts); }
};

// It selects from each query's range, unless it has `indices` or a `block_size`. Then it only writes `ranks`.
struct Indexer {
  using Part = Ranks;
  static constexpr int64_t kGroup = 64;  // The queries of blocks that share a reading of the keys.

  Pages k;
  Pages k_scale;               // One float32 for each key, or no pages.
  const float* q;              // [B, T, H, D]
  const float* weights;        // [B, T, H], or null for the bare product of one head.
  const int32_t* table;        // [B, table_width]
  const int32_t *start, *end;  // [B, T]: the positions that a query sees.
  const int32_t* indices;      // [B, T, width]: the only ones that it scores, or null.
  int32_t* ranks;              // [B, T, width]: of its indices, or of its blocks.
  int64_t batch, num_queries, heads, table_width, width, block_size;
  Selection selection;
  bool batch_invariant;
  Part (*score)(const Indexer&, Range queries, Range keys);

  int64_t group() const { return block_size ? kGroup : 1; }
  int64_t groups() const { return (num_queries + group() - 1) / group(); }
  int64_t units() const { return batch * groups(); }
  int64_t most_parts() const { return kMostParts / (block_size ? groups() : 1); }
  int64_t part_end(Range keys, int64_t start) const { return start + even_part(keys, most_parts()); }
  int64_t work_per_key() const { return std::max<int64_t>(queries(0).size() * heads, 8) * k.dim; }
  Range keys(int64_t unit) const { return indices ? Range{0, width} : hull(start, end, queries(unit)); }
  Part work(int64_t unit, Range keys) const { return keys.size() ? score(*this, queries(unit), keys) : Part{}; }

  Range queries(int64_t unit) const {
    int64_t origin = unit / groups() * num_queries, first = unit % groups() * group();
    return {origin + first, origin + std::min(first + group(), num_queries)};
  }

  // The stream finds a key's scale as it would its value.
  TileStream stream(int64_t query, Range keys) const {
    return {.keys = k, .values = k_scale.pages ? k_scale : k, .table = table + query / num_queries * table_width,
            .indices = indices ? indices + query * width : nullptr, .head = 0, .length = INT32_MAX,
            .next = keys.start, .end = keys.end};
  }
  float scale(const Tile& tile, int key) const {
    return k.gain() * (k_scale.pages ? *(const float*)tile.values[key] : 1);
  }

  void finish(int64_t unit, std::vector<Part>& parts) const {
    if (!indices && !block_size) return selection.select(unit, start[unit], parts);
    Range own = queries(unit), seen = keys(unit);
    int32_t* out = ranks + own.start * width;
    if (indices) {
      for (const Part& part : parts) out = std::copy(part.begin(), part.end(), out);
      return;
    }
    // A part of blocks is `[the unit's blocks, its queries]`.
    for (int64_t block = seen.start / block_size, at = 0; block * block_size < seen.end; block++) {
      for (int64_t query = 0; query < own.size(); query++, at++) {
        int32_t& best = out[query * width + block] = kHidden;
        for (const Part& part : parts) best = part.empty() ? best : std::max(best, part[at]);
      }
    }
  }
};

}  // namespace jaxops
