// Vectors of `LANES` numbers, in GCC's and Clang's vector extension. Only the conversions name instructions.

constexpr int kLanes = LANES;
typedef float Floats __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));
typedef uint32_t Words __attribute__((vector_size(4 * kLanes), aligned(2), may_alias));
typedef uint16_t Halves __attribute__((vector_size(2 * kLanes), aligned(2), may_alias));
typedef int8_t Bytes __attribute__((vector_size(kLanes), aligned(1), may_alias));
typedef uint32_t Word __attribute__((may_alias));
// These hold the numbers of two vectors.
typedef uint16_t HalfPair __attribute__((vector_size(4 * kLanes)));
typedef int8_t BytePair __attribute__((vector_size(2 * kLanes), aligned(1), may_alias));

#if LANES == 16
INLINE HalfPair widen(BytePair x) { return (HalfPair)_mm512_cvtepi8_epi16((__m256i)x); }
INLINE Ints widen(Bytes x) { return (Ints)_mm512_cvtepi8_epi32((__m128i)x); }
INLINE Halves half_of(HalfPair x, int i) {
  return (Halves)(i ? _mm512_extracti64x4_epi64((__m512i)x, 1) : _mm512_castsi512_si256((__m512i)x));
}
INLINE Floats from_float16(Halves x) { return (Floats)_mm512_cvtph_ps((__m256i)x); }
#elif LANES == 8
INLINE HalfPair widen(BytePair x) { return (HalfPair)_mm256_cvtepi8_epi16((__m128i)x); }
INLINE Ints widen(Bytes x) { return (Ints)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128((int64_t)x)); }
INLINE Halves half_of(HalfPair x, int i) {
  return (Halves)(i ? _mm256_extracti128_si256((__m256i)x, 1) : _mm256_castsi256_si128((__m256i)x));
}
INLINE Floats from_float16(Halves x) { return (Floats)_mm256_cvtph_ps((__m128i)x); }
#else
INLINE HalfPair widen(BytePair x) { return __builtin_convertvector(x, HalfPair); }
INLINE Ints widen(Bytes x) { return __builtin_convertvector(x, Ints); }
INLINE Halves half_of(HalfPair x, int i) { return ((const Halves*)&x)[i]; }
// XLA's threads flush subnormal floats to zero, so a subnormal half goes through an integer.
INLINE Floats from_float16(Halves x) {
  Words wide = __builtin_convertvector(x, Words);
  Ints bits = (Ints)(wide & 0x7FFF), normal = (bits << 13) + (112 << 23);
  Ints subnormal = (Ints)(__builtin_convertvector(bits, Floats) * 0x1p-24f);
  Ints magnitude = bits < 0x0400 ? subnormal : bits < 0x7C00 ? normal : normal | 0x7F800000;
  return (Floats)((Words)magnitude | (wide & 0x8000) << 16);
}
#endif

constexpr int kPair = 2 * kLanes;

// Vector `half` of the pair that holds a token's channels from `channel` on. bfloat16 comes as the even
// channels and then the odd ones, which takes one instruction each where the plain order would take two.
template <Format format>
INLINE Floats load(const char* token, int64_t channel, int half) {
  const char* at = token + channel * item_size(format);
  if (format == kFloat32) return ((const Floats*)at)[half];
  if (format == kFloat16) return from_float16(((const Halves*)at)[half]);
  if (format == kBFloat16) return (Floats)(half ? *(const Words*)at & 0xFFFF0000 : *(const Words*)at << 16);
  if (format == kInt8) return __builtin_convertvector(widen(((const Bytes*)at)[half]), Floats);
  HalfPair bits = widen(*(const BytePair*)at) << (format == kFloat8E5M2 ? 8 : 7);
  // Placed as a half's, e4m3's bits are worth a 256th: see `load_gain`. The exponent's spare bit holds a
  // copy of the sign, and must be set only in a NaN, whose other bits are all ones and so carry into it.
  if (format == kFloat8E4M3) bits ^= (bits + 0x80) & 0x4000;
  return from_float16(half_of(bits, half));
}

// Copies a row's channels to a row of a `Matrix`, in the order in which `load` gives them, or back out of it.
template <bool back = false>
INLINE void reorder(int64_t format, const float* from, int64_t dim, float* to) {
  if (format != kBFloat16) return (void)std::copy_n(from, dim, to);
  for (int64_t c = 0; c < dim; c += kPair, to += kPair) {
    float x[kPair] = {};
    back || c + kPair <= dim ? std::copy_n(from + c, kPair, x) : std::copy(from + c, from + dim, x);
    for (int i = 0; back && i < kLanes; i++) to[2 * i] = x[i], to[2 * i + 1] = x[kLanes + i];
    for (int i = 0; !back && i < kLanes; i++) to[i] = x[2 * i], to[kLanes + i] = x[2 * i + 1];
  }
}

INLINE Floats& vector_at(float* x) { return *(Floats*)x; }
INLINE Floats splat(float x) { return x - Floats{}; }
INLINE Floats larger(Floats a, Floats b) { return a > b ? a : b; }

// Lane `i` is lane `first + step * i / repeats` of `a` followed by `b`.
template <int first, int step, int repeats = 1, int... i>
INLINE Floats pick(Floats a, Floats b, std::integer_sequence<int, i...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, (first + step * i / repeats)...);
#else
  return __builtin_shuffle(a, b, Ints{(first + step * i / repeats)...});
#endif
}
using EachLane = std::make_integer_sequence<int, kLanes>;

template <int lanes>
INLINE Floats rotate(Floats x) {
  return pick<lanes, 1>(x, x, EachLane{});
}

// Lane `i` is the sum of all the lanes of `x[i]`, if there are as many vectors as lanes.
template <int count>
INLINE Floats sum_each(const Floats* x) {
  if constexpr (count == 1) {
    return x[0];
  } else {
    Floats a = sum_each<count / 2>(x), b = sum_each<count / 2>(x + count / 2);
    return pick<0, 2>(a, b, EachLane{}) + pick<1, 2>(a, b, EachLane{});
  }
}

// `to[c][r] = from[r][c]`, for sides that are multiples of `kLanes`.
inline void transpose(const float* from, int64_t rows, int64_t columns, float* to) {
  for (int64_t r = 0; r < rows; r += kLanes) {
    for (int64_t c = 0; c < columns; c += kLanes) {
      Floats x[kLanes], y[kLanes];
      UNROLL_WIDE for (int i = 0; i < kLanes; i++) x[i] = *(const Floats*)(from + (r + i) * columns + c);
      UNROLL for (int sorted = 1; sorted < kLanes; sorted *= 2) {
        UNROLL_WIDE for (int i = 0; i < kLanes / 2; i++) {
          y[i] = pick<0, 2>(x[2 * i], x[2 * i + 1], EachLane{});
          y[i + kLanes / 2] = pick<1, 2>(x[2 * i], x[2 * i + 1], EachLane{});
        }
        UNROLL_WIDE for (int i = 0; i < kLanes; i++) x[i] = y[i];
      }
      UNROLL_WIDE for (int i = 0; i < kLanes; i++) vector_at(to + (c + i) * rows + r) = x[i];
    }
  }
}

// For `x <= 0`, to 2e-7 of the result. It keeps a NaN, and gives 0 where the result would be subnormal.
INLINE Floats exp_of(Floats x) {
  constexpr float kRounder = 0x1.8p23f + 127;  // Adding it leaves the nearest exponent in the low bits.
  Floats power = x * 1.44269504f, rounded = power + kRounder, fraction = power - (rounded - kRounder);
  Floats y = splat(0.00132647273f);  // The minimax polynomial for 2 ** fraction that is 1 at 0.
  for (float c : {0.00967151299f, 0.0555073358f, 0.240222424f, 0.693147004f, 1.f}) y = y * fraction + c;
  return power < -125.f ? Floats{} : y * (Floats)((Words)rounded << 23);
}

INLINE Floats tanh_of(Floats x) {
  Floats size = larger(-x, x), decay = exp_of(-2.f * size), far = (1.f - decay) / (1.f + decay);
  // Near 0 that difference cancels, and the Taylor series is exact.
  Floats square = x * x, series = splat(62.f / 2835);
  for (float c : {-17.f / 315, 2.f / 15, -1.f / 3, 1.f}) series = series * square + c;
  return size < 0.25f ? x * series : x < 0.f ? -far : far;
}
