// Exact top-k, of an array's rows or of the lightning indexer's scores (DeepSeek-V3.2, arXiv:2512.02556).
//
// A unit is one row. Its parts rank their entries, and a histogram of the ranks' high bits then leaves few
// candidates to compare. With few heads the indexer's roofline is the memory's bandwidth.
#pragma once

#include <cmath>
#include <cstring>
#include <functional>

#include "tasks.h"

namespace jaxops {

// The order of `_core/ranks.py`: -0 equals +0, every NaN is above inf, and `kHidden` is below -inf.
constexpr int32_t kNanRank = 0x7FC00000, kHidden = -kNanRank;

inline int32_t rank(float x) {
  int32_t bits;
  std::memcpy(&bits, &x, 4);
  int32_t magnitude = bits & 0x7FFFFFFF;
  return magnitude > 0x7F800000 ? kNanRank : bits < 0 ? -magnitude : magnitude;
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
    if (count <= k) return {kHidden + 1, count};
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

  const float* x;  // [rows, width]
  int64_t rows, width;
  Selection selection;

  int64_t units() const { return rows; }
  int64_t most_parts() const { return 1; }
  int64_t work_per_key() const { return 64; }
  Range keys(int64_t) const { return {0, width}; }

  Part work(int64_t row, Range) const {
    Ranks ranks(width);
    std::transform(x + row * width, x + (row + 1) * width, ranks.begin(), [](float x) { return rank(x); });
    return ranks;
  }

  void finish(int64_t row, std::vector<Part>& parts) const { selection.select(row, 0, parts); }
};

struct Indexer {
  using Part = Ranks;

  Pages k;
  Pages k_scale;               // One float32 for each key, or no pages.
  const float* q;              // [B, T, H, D]
  const float* weights;        // [B, T, H]
  const int32_t* table;        // [B, table_width]
  const int32_t *start, *end;  // [B, T]: the positions that a query sees.
  int64_t batch, num_queries, heads, table_width;
  Selection selection;
  Part (*score)(const Indexer&, int64_t query, Range);

  int64_t units() const { return batch * num_queries; }
  int64_t most_parts() const { return kMostParts; }
  int64_t work_per_key() const { return std::max<int64_t>(heads, 8) * k.layout.dim; }
  Range keys(int64_t query) const { return {start[query], end[query]}; }
  Part work(int64_t query, Range keys) const { return score(*this, query, keys); }
  void finish(int64_t query, std::vector<Part>& parts) const { selection.select(query, start[query], parts); }
};

}  // namespace jaxops
