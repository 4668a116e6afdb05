// Vectors of `LANES` numbers, in GCC's and Clang's vector extension. Only the conversions name instructions.

constexpr int kLanes = LANES;
typedef float Floats __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));
typedef uint32_t Words __attribute__((vector_size(4 * kLanes), aligned(2), may_alias));
typedef uint16_t Halves __attribute__((vector_size(2 * kLanes), aligned(2), may_alias));
typedef int8_t Bytes __attribute__((vector_size(kLanes), aligned(1), may_alias));

#if LANES == 16
INLINE Halves widen(Bytes x) { return (Halves)_mm256_cvtepi8_epi16((__m128i)x); }
INLINE Floats from_float16(Halves x) { return (Floats)_mm512_cvtph_ps((__m256i)x); }
#elif LANES == 8
INLINE Halves widen(Bytes x) { return (Halves)_mm_cvtepi8_epi16(_mm_cvtsi64_si128((int64_t)x)); }
INLINE Floats from_float16(Halves x) { return (Floats)_mm256_cvtph_ps((__m128i)x); }
#else
INLINE Halves widen(Bytes x) { return __builtin_convertvector(x, Halves); }
// XLA's threads flush subnormal floats to zero, so a subnormal half goes through an integer.
INLINE Floats from_float16(Halves x) {
  Words wide = __builtin_convertvector(x, Words);
  Ints bits = (Ints)(wide & 0x7FFF), normal = (bits << 13) + (112 << 23);
  Ints subnormal = (Ints)(__builtin_convertvector(bits, Floats) * 0x1p-24f);
  Ints magnitude = bits < 0x0400 ? subnormal : bits < 0x7C00 ? normal : normal | 0x7F800000;
  return (Floats)((Words)magnitude | (wide & 0x8000) << 16);
}
#endif

constexpr int item_size(int64_t format) { return format == kFloat32 ? 4 : format <= kFloat16 ? 2 : 1; }

template <Format format>
constexpr int kItemSize = item_size(format);

template <Format format>
INLINE Floats convert(const char* at) {
  if (format == kFloat32) return *(const Floats*)at;
  if (format == kFloat16) return from_float16(*(const Halves*)at);
  if (format == kFloat8E5M2) return from_float16(widen(*(const Bytes*)at) << 8);
  // Placed as a half's, e4m3's bits are worth a 256th. Only NaN's, all ones, carry into the spare bit.
  Halves bits = (widen(*(const Bytes*)at) << 7) & 0xBF80;
  return from_float16(bits | ((bits + 0x80) & 0x4000)) * 256.f;
}

constexpr int kPair = 2 * kLanes;

// Vector `half` of the pair that holds a token's channels from `channel` on. bfloat16 comes as the even
// channels and then the odd ones, which takes one instruction each where the plain order would take two.
template <Format format>
INLINE Floats load(const char* token, int64_t channel, int half) {
  const char* at = token + channel * kItemSize<format>;
  if (format != kBFloat16) return convert<format>(at + half * kLanes * kItemSize<format>);
  Words both = *(const Words*)at;
  return (Floats)(half ? both & 0xFFFF0000 : both << 16);
}

// Where `load` puts a channel.
INLINE int64_t loaded_place(int64_t format, uint64_t channel) {
  return format == kBFloat16 ? channel / kPair * kPair + channel % 2 * kLanes + channel % kPair / 2 : channel;
}

INLINE Floats& vector_at(float* x) { return *(Floats*)x; }
INLINE Floats splat(float x) { return x - Floats{}; }
INLINE Floats larger(Floats a, Floats b) { return a > b ? a : b; }

// Lane `i` is lane `first + step * i` of `a` followed by `b`.
template <int first, int step, int... i>
INLINE Floats pick(Floats a, Floats b, std::integer_sequence<int, i...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, (first + step * i)...);
#else
  return __builtin_shuffle(a, b, Ints{(first + step * i)...});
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

// For `x <= 0`, to 2e-7 of the result. It keeps a NaN, and gives 0 where the result would be subnormal.
INLINE Floats exp_of(Floats x) {
  constexpr float kRounder = 0x1.8p23f;  // Adding it leaves a number's nearest integer in the low bits.
  Floats power = x * 1.44269504f, rounded = power + kRounder, fraction = power - (rounded - kRounder);
  // The Taylor series of 2 ** fraction.
  Floats y = splat(1.52527338e-5f);
  for (float c :
       {1.54035304e-4f, 1.33335581e-3f, 9.61812911e-3f, 5.55041087e-2f, 0.240226507f, 0.693147181f, 1.f}) {
    y = y * fraction + c;
  }
  return power < -125.f ? Floats{} : y * (Floats)(((Words)rounded + 127) << 23);
}

INLINE Floats tanh_of(Floats x) {
  Floats size = larger(-x, x), decay = exp_of(-2.f * size), far = (1.f - decay) / (1.f + decay);
  // Near 0 that difference cancels, and the Taylor series is exact.
  Floats square = x * x, series = splat(62.f / 2835);
  for (float c : {-17.f / 315, 2.f / 15, -1.f / 3, 1.f}) series = series * square + c;
  return size < 0.25f ? x * series : x < 0.f ? -far : far;
}
