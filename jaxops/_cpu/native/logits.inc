// Scales and masks a tile's products with a block of `rows` rows. They lie at `logits[key * rows + row]`.

template <int rows>
INLINE void scale_logits(const Attention& job, int64_t head, float* logits) {
  Floats scale = splat(job.logit_scale[head] * job.k.gain());
  for (int i = 0; i < kTile * rows; i += kLanes) {
    Floats& x = vector_at(logits + i);
    x = job.soft_cap ? job.soft_cap * tanh_of(x * scale / job.soft_cap) : x * scale;
  }
}

// Multiplies each token's logits, or its weights, by its scale if it has just one.
template <int rows>
INLINE void scale_by_token(const Pages& pages, Tokens tokens, float* x) {
  if (!pages.has_one_scale()) return;
  float scales[kTile + kLanes] = {};
  for (int key = 0; key < kTile; key++) scales[key] = pages.scale(tokens[key]);
  for (int i = 0; i < kTile * rows; i += kLanes) {
    Floats some = vector_at(scales + i / rows);
    vector_at(x + i) *= pick<0, 1, rows>(some, some, EachLane{});
  }
}

// What each row of a unit sees, in blocks of `rows`. A row of padding sees nothing.
template <int rows>
class Masks {
 public:
  Masks(const Attention& job, Attention::Unit unit, int64_t blocks)
      : step_start_(job.tree.mask ? job.tree.step_start[unit.sequence] : INT32_MAX), blocks_(blocks) {
    for (int64_t row = 0; row < unit.queries.size() * job.ratio(); row++) {
      int64_t query = unit.queries.start + row / job.ratio();
      Block& block = blocks_[row / rows];
      int32_t start = block.start[row % rows] = job.start[query], end = block.end[row % rows] = job.end[query];
      block.by_all = {std::max<int64_t>(block.by_all.start, start), std::min<int64_t>(block.by_all.end, end)};
      if (job.tree.mask) block.tree[row % rows] = job.tree.mask + query * job.num_queries;
    }
    for (Block& block : blocks_) block.by_any = hull(block.start, block.end, {0, rows});
  }

  // A dense tile's positions rise, and a sparse query's range holds all of its tile's.
  bool misses(const Tile& tile, int64_t block) const {
    Range seen = blocks_[block].by_any;
    return tile.position[0] >= seen.end || tile.position[kTile - 1] < seen.start;
  }

  // Sets a block's logits to -inf at the keys that its rows miss, and past the tile's end.
  INLINE void hide(const Tile& tile, int64_t index, float* __restrict logits) const {
    const Block& block = blocks_[index];
    bool all_see = block.by_all.start <= tile.position[0] && tile.position[kTile - 1] < block.by_all.end;
    for (int key = all_see ? tile.count : 0; key < kTile; key++) {
      int32_t position = key < tile.count ? tile.position[key] : -1;
      for (int row = 0; row < rows; row++) {
        float& x = logits[key * rows + row];
        x = (block.start[row] <= position) & (position < block.end[row]) ? x : -INFINITY;
      }
    }
    for (int key = tile.count - 1; key >= 0 && tile.position[key] >= step_start_; key--) {
      for (int row = 0; row < rows; row++) {
        const bool* mask = block.tree[row];
        if (mask && !mask[tile.position[key] - step_start_]) logits[key * rows + row] = -INFINITY;
      }
    }
  }

 private:
  struct Block {
    int32_t start[rows] = {}, end[rows] = {};
    const bool* tree[rows] = {};
    Range by_all = {0, INT32_MAX}, by_any = {};  // The positions that all of its rows see, and that any does.
  };
  int64_t step_start_;
  std::vector<Block> blocks_;
};
