// The two products of a tile of tokens with a block of query rows.
//
// A vector of logits holds `kKeys` keys by `kRows` rows: lane `key * kRows + row`.
// Each product also prefetches what is read next, spread through its own work, so memory never stands idle.

constexpr int kRows = 4, kKeys = kLanes / kRows, kVectors = kTile / kKeys;

INLINE int64_t padded_rows(int64_t rows) { return (rows + kRows - 1) / kRows * kRows; }
INLINE int64_t padded_dim(int64_t dim) { return (dim + kPair - 1) / kPair * kPair; }

INLINE void prefetch(const char* start, int64_t bytes) {
  for (int64_t i = 0; i < bytes; i += 64) {
    kPrefetchesToL2 ? __builtin_prefetch(start + i, 0, 1) : __builtin_prefetch(start + i);
  }
}

using Tokens = const char* const*;

// Where a product finds a tile's tokens, and those to prefetch, if any.
struct Operand {
  Format format;
  int64_t dim;  // A multiple of `kPair`.
  Tokens tokens, ahead;
};

// Prefetches a tile's tokens a little at a time, in the order of their addresses. In the order in which a
// product reads them, the processor sees no stream to follow, and a Zen 3 takes 1.5 times as long.
struct Prefetcher {
  Tokens tokens;
  int64_t token_bytes, offset = 0;

  INLINE void advance(int64_t bytes) {
    if (!tokens) return;
    prefetch(*tokens + offset, bytes);
    offset += bytes;
    if (offset >= token_bytes) offset = 0, tokens++;
  }
};

#define CALL_FOR_FORMAT(format, function, ...)                        \
  switch (format) {                                                   \
    case kFloat32: return function<kFloat32>(__VA_ARGS__);            \
    case kBFloat16: return function<kBFloat16>(__VA_ARGS__);          \
    case kFloat16: return function<kFloat16>(__VA_ARGS__);            \
    case kFloat8E4M3: return function<kFloat8E4M3>(__VA_ARGS__);      \
    case kFloat8E5M2: return function<kFloat8E5M2>(__VA_ARGS__);      \
    case kInt8: return function<kInt8>(__VA_ARGS__);                  \
  }

// Gives tokens to the products. Most are read where they lie. They are first copied out as float32 if they
// have several scales or end inside a pair of vectors, or if many rows would each convert them, or find them
// so far apart that they evict each other from the L1 cache.
class Reader {
 public:
  Reader(const Pages& pages, int64_t rows) : pages_(pages), format_(Format(pages.format)), dim_(pages.dim) {
    bool is_ready = format_ == kFloat32 && pages.token_bytes <= 4 * dim_;
    copies_ = pages.has_several_scales() || dim_ % kPair || (!is_ready && rows > (format_ <= kFloat16 ? 8 : 4));
    scratch_ = Matrix(copies_ ? kTile : 0, dim_);
    for (int i = 0; copies_ && i < kTile; i++) copied_[i] = (const char*)scratch_[i];
  }

  bool copies() const { return copies_; }

  Operand read(Tokens tokens, Tokens ahead) {
    if (!copies_) return {format_, dim_, tokens, ahead};
    copy(tokens, ahead);
    return {kFloat32, padded_dim(dim_), copied_, nullptr};
  }

 private:
  void copy(Tokens tokens, Tokens ahead) { CALL_FOR_FORMAT(format_, copy_as, tokens, ahead) }

  template <Format format>
  void copy_as(Tokens tokens, Tokens ahead) {
    int64_t whole = dim_ / kPair * kPair;
    for (int64_t i = 0; i < kTile; i++) {
      auto* target = (Floats*)scratch_[i];
      const char* token = tokens[i];
      if (ahead) prefetch(ahead[i], pages_.row_bytes());
      for (int64_t c = 0; c < whole; c += kPair) {
        for (int half : {0, 1}) *target++ = load<format>(token, c, half);
      }
      if (whole < dim_) {
        alignas(4) char tail[4 * kPair] = {};
        std::memcpy(tail, token + whole * item_size(format), (dim_ - whole) * item_size(format));
        for (int half : {0, 1}) *target++ = load<format>(tail, 0, half);
      }
      if (item_size(format) == 1 && pages_.has_several_scales()) finish_scaled(token, scratch_[i]);
    }
  }

  // `channels` has every byte as if it were a code.
  INLINE void finish_scaled(const char* token, float* __restrict channels) const {
    int64_t coded = std::min(pages_.coded, dim_), c = 0;
    for (int64_t block = 0; c < coded; block++) {
      float scale = pages_.scale(token, block) * pages_.load_gain();
      for (int64_t end = std::min(c + pages_.scale_block, coded); c < end; c++) channels[c] *= scale;
    }
    for (const char* wide = token + c; c < dim_; c++, wide += 2) {
      uint16_t half;
      std::memcpy(&half, wide, 2);
      ((Word*)channels)[c] = Word{half} << 16;
    }
  }

  const Pages& pages_;
  Format format_;
  int64_t dim_;
  bool copies_;
  Matrix scratch_;
  const char* copied_[kTile];
};

template <Format format>
void multiply_keys_as(float* q, int64_t stride, Operand keys, float* logits) {
  constexpr int kAtOnce = std::max(kKeys, 2);  // Fewer than eight sums would wait for each other.
  Prefetcher ahead{keys.ahead, keys.dim * item_size(format)};
  for (int64_t first = 0; first < kTile; first += kAtOnce) {
    Floats sums[kAtOnce * kRows] = {};
    int64_t c = 0;
    do {
      UNROLL for (int key = 0; key < kAtOnce; key++) {
        ahead.advance(kPair * item_size(format));
        UNROLL for (int half = 0; half < 2; half++) {
          Floats k = load<format>(keys.tokens[first + key], c, half);
          UNROLL for (int row = 0; row < kRows; row++) {
            sums[key * kRows + row] += vector_at(q + row * stride + c + half * kLanes) * k;
          }
        }
      }
    } while ((c += kPair) < keys.dim);
    UNROLL for (int key = 0; key < kAtOnce; key += kKeys) {
      vector_at(logits + (first + key) * kRows) = sum_each<kLanes>(sums + key * kRows);
    }
  }
}

// `logits[key * kRows + row] = q[row] · keys[key]`, for the `kRows` rows from `q`.
inline void multiply_keys(float* q, int64_t stride, const Operand& keys, float* logits) {
  CALL_FOR_FORMAT(keys.format, multiply_keys_as, q, stride, keys, logits)
}

// The `width` vectors of channels from `c` on, whose sums stay in registers for the whole tile.
template <Format format, int width>
INLINE void add_channels(const float* weights, int count, const Operand& values, Floats rescale, float* out,
                         int64_t stride, int64_t c, Prefetcher& ahead) {
  Floats sums[kRows][width];
  UNROLL for (int row = 0; row < kRows; row++) {
    UNROLL for (int i = 0; i < width; i++) {
      sums[row][i] = vector_at(out + row * stride + c + i * kLanes) * rescale[row];
    }
  }
  int64_t key = 0;
  do {
    ahead.advance(width * kLanes * item_size(format));
    UNROLL for (int i = 0; i < width; i++) {
      Floats v = load<format>(values.tokens[key], c + i / 2 * kPair, i % 2);
      UNROLL for (int row = 0; row < kRows; row++) sums[row][i] += weights[key * kRows + row] * v;
    }
  } while (++key < count);
  UNROLL for (int row = 0; row < kRows; row++) {
    UNROLL for (int i = 0; i < width; i++) vector_at(out + row * stride + c + i * kLanes) = sums[row][i];
  }
}

template <Format format>
void add_values_as(const float* weights, int count, Operand values, Floats rescale, float* out,
                   int64_t stride) {
  Prefetcher ahead{values.ahead, values.dim * item_size(format)};
  int64_t c = 0;
  // Only AVX-512 has the registers for 16 sums.
  for (; kLanes == 16 && c + 4 * kLanes <= values.dim; c += 4 * kLanes) {
    add_channels<format, 4>(weights, count, values, rescale, out, stride, c, ahead);
  }
  for (; c < values.dim; c += kPair) {
    add_channels<format, 2>(weights, count, values, rescale, out, stride, c, ahead);
  }
}

// `out[row] = out[row] * rescale[row] + Σ weights[key * kRows + row] * values[key]`, for `count` keys.
inline void add_values(const float* weights, int count, const Operand& values, Floats rescale, float* out,
                       int64_t stride) {
  CALL_FOR_FORMAT(values.format, add_values_as, weights, count, values, rescale, out, stride)
}

#undef CALL_FOR_FORMAT

// Attention's blocks of `kRows` rows, each stored row by row. loops.inc says what the methods do.
class NarrowBlocks {
 public:
  static constexpr int kBlockRows = kRows;

  NarrowBlocks(const Pages& k, const Pages& v, bool is_latent, int64_t rows, int64_t blocks, Matrix q)
      : key_reader_(k, rows),
        value_reader_(v, is_latent ? 0 : rows),
        value_dim_(padded_dim(v.dim)),
        is_latent_(is_latent),
        alternates_(!is_latent && k.token_bytes <= k.head_bytes && !key_reader_.copies() && v.dim == k.dim &&
                    v.format == k.format),
        q_(std::move(q)),
        out_(blocks * kRows, v.dim) {}

  Matrix take_sums() { return std::move(out_); }

  INLINE void read(const Tile& tile, const Tile& next) {
    keys_ = key_reader_.read(tile.keys, next.count ? next.keys : nullptr);
    values_ = {.format = keys_.format, .dim = value_dim_, .tokens = keys_.tokens, .ahead = nullptr};
    if (!is_latent_) values_ = value_reader_.read(tile.values, next.count ? next.values : nullptr);
    if (alternates_) values_.ahead = std::exchange(keys_.ahead, tile.values);
  }

  INLINE void multiply(int64_t block, float* logits) {
    multiply_keys(q_[block * kRows], q_.stride(), keys_, logits);
    keys_.ahead = nullptr;
  }

  INLINE void add(int64_t block, float* weights, int count, const Floats* rescale) {
    add_values(weights, count, values_, *rescale, out_[block * kRows], out_.stride());
    values_.ahead = nullptr;
  }

 private:
  Reader key_reader_, value_reader_;
  int64_t value_dim_;
  bool is_latent_;
  // Each product can prefetch for the other. Then half as much waits in the L1 cache: a fifth faster.
  bool alternates_;
  Matrix q_, out_;
  Operand keys_, values_;
};
