// Finds a sequence's keys and values where they lie in a pool, a tile at a time.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <vector>

#include "xla/ffi/api/ffi.h"

namespace jaxops {

namespace ffi = xla::ffi;

// `FORMATS` in library.py lists these in the same order.
enum Format : int64_t { kFloat32, kBFloat16, kFloat16, kFloat8E4M3, kFloat8E5M2, kInt8 };
constexpr int item_size(int64_t format) { return format == kFloat32 ? 4 : format <= kFloat16 ? 2 : 1; }

// Where an array's tokens lie. `describe` in library.py works it out for every kind of pool.
struct Layout {
  int64_t format, dim, page_size, pages, heads, first_byte, token_bytes, head_bytes, page_bytes;
  // As in `_core/scaled_rows.py`, or 0. A token's `wide` bfloat16 channels follow its `coded` ones.
  int64_t scale_block, coded, wide;
};

// One layer of a pool. Its scales are in its rows, unless they come `beside` it.
struct Pages : Layout {
  Pages() = default;
  Pages(ffi::AnyBuffer pool, Layout layout, int32_t layer, const float* beside = nullptr)
      : Layout(layout), data((char*)pool.untyped_data() + layer * pages * page_bytes + first_byte) {
    scales_ratio = beside ? 4.0 / scale_block : 1;
    scales = beside ? (char*)(beside + layer * pages * page_bytes / scale_block) : data + coded + 2 * wide;
  }

  char* token(int64_t page, int64_t head, int64_t slot) const {
    return data + page * page_bytes + head * head_bytes + slot * token_bytes;
  }
  float scale(const char* token, int64_t block = 0) const {
    float x;
    std::memcpy(&x, scales + int64_t((token - data) * scales_ratio + 0.5) + 4 * block, 4);
    return x;
  }
  // A token's only scale goes on its logit or its weight. Several go on its channels, as they are copied.
  bool has_one_scale() const { return scale_block && scale_block == coded + wide; }
  bool has_several_scales() const { return scale_block && !has_one_scale(); }
  int64_t row_bytes() const { return scale_block ? token_bytes : dim * item_size(format); }
  // The factor that the loads leave out, and what is left of it for the results.
  float load_gain() const { return format == kFloat8E4M3 ? 256 : 1; }
  float gain() const { return has_several_scales() ? 1 : load_gain(); }

  char* data;
  const char* scales;
  double scales_ratio;  // The bytes from a token's scales to the next one's, over `token_bytes`.
};

// The keys of one step. At 128 float32 channels they fill half of a 32 KiB L1 cache.
constexpr int kTile = 32;

struct Tile {
  int count, turn;  // `turn` counts its head from the stream's first.
  // Past `count`, these three repeat the last token, so that a whole tile can always be read.
  int32_t position[kTile];
  const char* keys[kTile];
  const char* values[kTile];

  void set(int64_t place, int32_t at, const char* key, const char* value) {
    position[place] = at, keys[place] = key, values[place] = value;
  }
};

// Walks the positions `[next, end)` of one sequence, or those entries of `indices`, with a tile for each of
// `heads` heads in turn. It leaves out a position outside `[0, length)`, and one on a missing page.
//
// If it is `aligned`, a key's place in its tile is its position modulo `kTile`, wherever the walk began. The
// places before a tile's first key then repeat that key, at position -1.
struct TileStream {
  const Pages &keys, &values;
  const int32_t* table;
  const int32_t* indices;
  int64_t head, length, next, end;
  int heads = 1, turn = 0;
  bool aligned = false;

  void fill(Tile& tile) {
    int64_t page_size = keys.page_size, count = 0, first = next;
    while (next < end && count < kTile) {
      int64_t position = indices ? indices[next] : next, place = aligned ? position % kTile : count;
      if (position < 0 || position >= length) {
        next++;
        continue;
      }
      int64_t entry = uint32_t(position) / uint32_t(page_size);  // A 64-bit division is three times slower.
      int64_t page = table[entry], slot = position - entry * page_size;
      int64_t run = indices ? 1 : std::min({page_size - slot, end - next, kTile - place});
      if (page < 0 || page >= keys.pages) {
        if (aligned && count) break;
        next += run;
        continue;
      }
      const char *key = keys.token(page, head + turn, slot), *value = values.token(page, head + turn, slot);
      for (; count < place; count++) tile.set(count, -1, key, value);
      for (int64_t i = 0, key_bytes = keys.token_bytes, value_bytes = values.token_bytes; i < run; i++) {
        tile.set(count + i, position + i, key + i * key_bytes, value + i * value_bytes);
      }
      count += run, next += run;
    }
    tile.turn = turn;
    turn = turn + 1 < heads ? turn + 1 : 0;
    if (turn) next = first;
    tile.count = count;
    for (int64_t i = count; count && i < kTile; i++) {
      tile.set(i, tile.position[count - 1], tile.keys[count - 1], tile.values[count - 1]);
    }
  }
};

// Goes through a stream's tiles, and knows the one after, so that its tokens can be prefetched.
struct Tiles {
  explicit Tiles(TileStream source) : stream(source) { stream.fill(*next); }

  bool advance() {
    std::swap(now, next);
    if (now->count) stream.fill(*next);
    return now->count;
  }

  TileStream stream;
  Tile both[2], *now = both, *next = both + 1;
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
