// Finds a sequence's keys and values where they lie in a pool, a tile at a time.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "xla/ffi/api/ffi.h"

namespace jaxops {

namespace ffi = xla::ffi;

// `FORMATS` in library.py lists these in the same order.
enum Format : int64_t { kFloat32, kBFloat16, kFloat16, kFloat8E4M3, kFloat8E5M2 };

// What a `PageLayout` says beyond the shape of its pool.
struct Layout {
  int64_t format, page_size, dim, fold;
};

// One layer of a `[layers, pages, heads, rows, lanes]` pool.
struct Pages {
  Pages(ffi::AnyBuffer pool, Layout layout, int32_t layer) : layout(layout) {
    auto shape = pool.dimensions();
    int64_t row_bytes = shape[4] * ffi::ByteWidth(pool.element_type());
    count = shape[1];
    heads = shape[2];
    token_bytes = row_bytes / layout.fold;
    head_bytes = row_bytes * shape[3];
    data = static_cast<const char*>(pool.untyped_data()) + layer * count * heads * head_bytes;
  }

  const char* token(int64_t page, int64_t head, int64_t slot) const {
    return data + (page * heads + head) * head_bytes + slot * token_bytes;
  }

  Layout layout;
  const char* data;
  int64_t count, heads, token_bytes, head_bytes;
};

// The keys of one step. At 128 float32 channels they fill half of a 32 KiB L1 cache.
constexpr int kTile = 32;

struct Tile {
  int count;
  // Past `count`, these three repeat the last token, so that a whole tile can always be read.
  int32_t position[kTile];
  const char* keys[kTile];
  const char* values[kTile];
};

// Walks the positions `[next, end)` of one head of one sequence, or those entries of `indices`. It leaves out
// what is not stored: a position outside `[0, length)`, and one on a missing page.
struct TileStream {
  const Pages &keys, &values;
  const int32_t* table;
  const int32_t* indices;
  int64_t head, length, next, end;

  void fill(Tile& tile) {
    int64_t page_size = keys.layout.page_size, count = 0;
    while (next < end && count < kTile) {
      int64_t position = indices ? indices[next] : next;
      if (position < 0 || position >= length) {
        next++;
        continue;
      }
      int64_t entry = uint32_t(position) / uint32_t(page_size);  // A 64-bit division is three times slower.
      int64_t page = table[entry], slot = position - entry * page_size;
      int64_t run = indices ? 1 : std::min({page_size - slot, end - next, kTile - count});
      next += run;
      if (page < 0 || page >= keys.count) continue;
      const char *key = keys.token(page, head, slot), *value = values.token(page, head, slot);
      for (int64_t i = 0, key_bytes = keys.token_bytes, value_bytes = values.token_bytes; i < run; i++) {
        tile.position[count + i] = position + i;
        tile.keys[count + i] = key + i * key_bytes;
        tile.values[count + i] = value + i * value_bytes;
      }
      count += run;
    }
    tile.count = count;
    for (int64_t i = count; count && i < kTile; i++) {
      tile.position[i] = tile.position[i - 1];
      tile.keys[i] = tile.keys[i - 1];
      tile.values[i] = tile.values[i - 1];
    }
  }
};

// Zeroed float32 rows. Each starts on a cache line, and is padded to whole pairs of vectors of any width.
class Matrix {
 public:
  Matrix() = default;
  Matrix(int64_t rows, int64_t columns) : stride_((columns + 31) / 32 * 2), lines_(rows * stride_) {}
  float* operator[](int64_t row) { return reinterpret_cast<float*>(lines_.data() + row * stride_); }
  int64_t stride() const { return 16 * stride_; }

 private:
  struct alignas(64) Line {
    float x[16];
  };
  int64_t stride_ = 0;
  std::vector<Line> lines_;
};

}  // namespace jaxops
