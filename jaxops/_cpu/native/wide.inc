// The two products of many rows, as in a prompt or over latent keys. They bound the call.
//
// Here a vector holds one channel, or one key's logit, of `kLanes` rows, and a key's numbers are broadcast
// one at a time. So both products are the outer-product step of a matrix multiplication (Goto and van de
// Geijn, 2008), with twelve sums in registers and no sum across lanes.

constexpr int kWideRows = 2 * kLanes;

// Whether these rows are many, and fill most of their blocks.
inline bool fills_wide_blocks(int64_t rows) {
  return rows >= 12 && 4 * rows >= 3 * ((rows + kWideRows - 1) / kWideRows * kWideRows);
}

// The logits of `count` keys. For each pair of vectors that it reads of a key, it prefetches `step` bytes.
template <int count>
INLINE void multiply_wide(float* q, Tokens keys, int64_t dim, float* logits, Prefetcher& ahead, int64_t step) {
  Floats sums[count][2] = {};
  for (int64_t first = 0; first < dim; first += kPair) {
    for (int key = 0; ahead.tokens && key < count; key++) ahead.advance(step);
    UNROLL for (int64_t c = first; c < first + kPair; c++) {
      Floats low = vector_at(q + c * kWideRows), high = vector_at(q + c * kWideRows + kLanes);
      UNROLL_WIDE for (int key = 0; key < count; key++) {
        Floats k = splat(((const float*)keys[key])[c]);
        sums[key][0] += k * low;
        sums[key][1] += k * high;
      }
    }
  }
  UNROLL_WIDE for (int key = 0; key < count; key++) {
    vector_at(logits + key * kWideRows) = sums[key][0];
    vector_at(logits + key * kWideRows + kLanes) = sums[key][1];
  }
}

// Adds the weighted values of `keys` keys to the `count` channels from `c` on.
template <int count>
INLINE void add_wide(float* weights, int keys, Tokens values, const Floats* rescale, float* out, int64_t c) {
  Floats sums[count][2];
  out += c * kWideRows;
  UNROLL_WIDE for (int i = 0; i < 2 * count; i++) {
    sums[i / 2][i % 2] = vector_at(out + i * kLanes) * rescale[i % 2];
  }
  int key = 0;
  do {
    Floats low = vector_at(weights + key * kWideRows), high = vector_at(weights + key * kWideRows + kLanes);
    UNROLL_WIDE for (int i = 0; i < count; i++) {
      Floats v = splat(((const float*)values[key])[c + i]);
      sums[i][0] += v * low;
      sums[i][1] += v * high;
    }
  } while (++key < keys);
  UNROLL_WIDE for (int i = 0; i < 2 * count; i++) vector_at(out + i * kLanes) = sums[i / 2][i % 2];
}

// Blocks of `kWideRows` rows, each stored channel by channel. loops.inc says what the methods do.
class WideBlocks {
 public:
  static constexpr int kBlockRows = kWideRows;

  WideBlocks(const Pages& k, const Pages& v, bool is_latent, int64_t rows, int64_t blocks, Matrix q)
      : key_reader_(k, rows),  // For so many rows, they give float32.
        value_reader_(v, is_latent ? 0 : rows),
        is_latent_(is_latent),
        rows_(blocks * kWideRows),
        key_bytes_(k.row_bytes()),
        value_bytes_(v.row_bytes()),
        channels_(padded_dim(v.dim)),
        q_(rows_, k.dim),
        out_(rows_, v.dim) {
    for (int64_t at = 0; at < rows_; at += kWideRows) transpose(q[at], kWideRows, q.stride(), q_[at]);
  }

  Matrix take_sums() {
    Matrix sums(rows_, channels_);
    for (int64_t at = 0; at < rows_; at += kWideRows) transpose(out_[at], out_.stride(), kWideRows, sums[at]);
    return sums;
  }

  INLINE void read(const Tile& tile, const Tile& next) {
    values_ = keys_ = key_reader_.read(tile.keys, nullptr);
    keys_.ahead = next.count ? next.keys : nullptr;
    if (is_latent_) return;
    values_ = value_reader_.read(tile.values, nullptr);
    values_.ahead = next.count ? next.values : nullptr;
  }

  INLINE void multiply(int64_t block, float* logits) {
    Operand keys = keys_;
    int64_t pairs = keys.dim / kPair, step = (key_bytes_ + pairs - 1) / pairs;
    Prefetcher ahead{std::exchange(keys_.ahead, nullptr), step * pairs};
    float* q = q_[block * kWideRows];
    static_assert(kTile == 2 * 6 + 4 * 5);
    int key = 0;
    for (; key < 2 * 6; key += 6) {
      multiply_wide<6>(q, keys.tokens + key, keys.dim, logits + key * kWideRows, ahead, step);
    }
    for (; key < kTile; key += 5) {
      multiply_wide<5>(q, keys.tokens + key, keys.dim, logits + key * kWideRows, ahead, step);
    }
  }

  INLINE void add(int64_t block, float* weights, int count, const Floats* rescale) {
    Tokens values = values_.tokens, ahead = std::exchange(values_.ahead, nullptr);
    float* out = out_[block * kWideRows];
    int64_t c = 0, channels = channels_, bytes = value_bytes_;
    for (int64_t key = 0; c + 6 <= channels; c += 6) {
      while (ahead && key < std::min<int64_t>((c + 11) * kTile / channels, kTile)) prefetch(ahead[key++], bytes);
      add_wide<6>(weights, count, values, rescale, out, c);
    }
    for (; c < channels; c += 2) add_wide<2>(weights, count, values, rescale, out, c);
  }

 private:
  Reader key_reader_, value_reader_;
  bool is_latent_;
  int64_t rows_, key_bytes_, value_bytes_, channels_;
  Matrix q_, out_;
  Operand keys_, values_;
};
