// The handlers that XLA calls, and the choice of instruction set. The Python beside this folder binds them.
//
// The code needs GCC or Clang for its vectors. Both also take named initialisers in C++17.

#include <numeric>
#include <utility>

#include "attention.h"
#include "selection.h"

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 4")
#define UNROLL_WIDE _Pragma("GCC unroll 16")

// The library is built for any processor of its kind. Only the functions between these may use more.
#define PRAGMA(text) _Pragma(#text)
#ifdef __clang__
#define BEGIN_TARGET(features) \
  PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define END_TARGET PRAGMA(clang attribute pop)
#else
#define BEGIN_TARGET(features) PRAGMA(GCC push_options) PRAGMA(GCC target(features))
#define END_TARGET PRAGMA(GCC pop_options)
#endif

// AMD's Zen 4 reads 1.6 times faster if it prefetches into its L2 cache than into its L1.
#ifdef __x86_64__
static const bool kPrefetchesToL2 = (__builtin_cpu_init(), __builtin_cpu_is("amd"));
#else
constexpr bool kPrefetchesToL2 = false;
#endif

#ifdef __x86_64__
#include <immintrin.h>

BEGIN_TARGET("avx512f,avx512bw,avx512dq,avx512vl,avx2,fma,f16c")
namespace jaxops::avx512 {
#define LANES 16
#include "loops.inc"
#undef LANES
}
END_TARGET

BEGIN_TARGET("avx2,fma,f16c")
namespace jaxops::avx2 {
#define LANES 8
#include "loops.inc"
#undef LANES
}
END_TARGET
#endif

// 128 bits: NEON on Arm, SSE2 on x86, or whatever else the compiler has.
namespace jaxops::portable {
#define LANES 4
#include "loops.inc"
#undef LANES
}

#define FIELD(name) StructMember<int64_t>(#name)
XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(jaxops::Layout, FIELD(format), FIELD(dim), FIELD(page_size), FIELD(pages),
                                      FIELD(heads), FIELD(first_byte), FIELD(token_bytes), FIELD(head_bytes),
                                      FIELD(page_bytes), FIELD(scale_block), FIELD(coded), FIELD(wide));

namespace jaxops {
namespace {

struct Loops {
  decltype(Attention::attend) attend;
  decltype(Indexer::score) score;
};

Loops widest_loops([[maybe_unused]] int64_t most_lanes) {
#ifdef __x86_64__
  // Every processor with AVX2 and FMA also has F16C.
  bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  bool has_avx512 = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                    __builtin_cpu_supports("avx512vl");
  if (most_lanes >= 16 && has_avx512) return {avx512::attend, avx512::score};
  if (most_lanes >= 8 && has_avx2) return {avx2::attend, avx2::score};
#endif
  return {portable::attend, portable::score};
}

using Any = ffi::AnyBuffer;
using F32 = ffi::Buffer<ffi::F32>;
using S32 = ffi::Buffer<ffi::S32>;

// An operand that a call does not have is an empty array.
template <class Buffer>
auto data_or_null(Buffer buffer) {
  return buffer.element_count() ? buffer.typed_data() : nullptr;
}

Tree tree_of(ffi::RemainingArgs operands) {
  if (operands.empty()) return {};
  return {operands.get<ffi::Buffer<ffi::PRED>>(0)->typed_data(), operands.get<S32>(1)->typed_data()};
}

Selection selection_into(ffi::Result<F32> values, ffi::Result<S32> indices, bool sorted) {
  return {.k = indices->dimensions().back(), .sorted = sorted, .values = values->typed_data(),
          .indices = indices->typed_data()};
}

ffi::Future attention(ffi::ThreadPool pool, F32 q, F32 sinks, Any k, Any v, S32 layer, S32 table,
                      F32 logit_scale, F32 v_scale, F32 k_scales, F32 v_scales, S32 start, S32 end, S32 indices,
                      ffi::RemainingArgs tree, ffi::Result<F32> out, ffi::Result<F32> lse, Layout k_layout,
                      Layout v_layout, float soft_cap, bool batch_invariant, int64_t most_lanes) {
  auto shape = q.dimensions();
  Pages keys(k, k_layout, *layer.typed_data(), data_or_null(k_scales));
  Pages values(v, v_layout, *layer.typed_data(), data_or_null(v_scales));
  // Heads that share their memory pages are read together, if their rows are few and each thread gets parts.
  int64_t seen = std::accumulate(end.typed_data(), end.typed_data() + end.element_count(), int64_t{0});
  bool is_shared = keys.head_bytes < keys.token_bytes && shape[1] * shape[2] <= 64 * keys.heads &&
                   seen >= 4 * kLeastPartKeys * pool.num_threads();
  return run(pool, Attention{
      .k = keys, .v = values, .q = q.typed_data(), .table = table.typed_data(),
      .start = start.typed_data(), .end = end.typed_data(), .indices = data_or_null(indices),
      .tree = tree_of(tree), .logit_scale = logit_scale.typed_data(), .v_scale = v_scale.typed_data(),
      .sinks = sinks.typed_data(), .out = out->typed_data(), .lse = lse->typed_data(),
      .batch = shape[0], .num_queries = shape[1], .heads = shape[2],
      .table_width = table.dimensions()[1], .slots = indices.dimensions().back(),
      .heads_together = int(!is_shared ? 1 : keys.heads <= 8 ? keys.heads : std::gcd(keys.heads, 8)),
      .soft_cap = soft_cap, .batch_invariant = batch_invariant, .attend = widest_loops(most_lanes).attend});
}

ffi::Future indexer(ffi::ThreadPool pool, F32 q, F32 weights, Any k, S32 layer, S32 table, S32 start, S32 end,
                    S32 listed, Any k_scale, ffi::Result<F32> scores, ffi::Result<S32> indices, Layout layout,
                    Layout scale_layout, int64_t block_size, bool sorted, bool batch_invariant,
                    int64_t most_lanes) {
  auto shape = q.dimensions();
  int32_t scale_layer = k_scale.dimensions()[0] > 1 ? *layer.typed_data() : 0;  // It may come alone.
  return run(pool, Indexer{
      .k = Pages(k, layout, *layer.typed_data()), .k_scale = Pages(k_scale, scale_layout, scale_layer),
      .q = q.typed_data(), .weights = data_or_null(weights), .table = table.typed_data(),
      .start = start.typed_data(), .end = end.typed_data(), .indices = data_or_null(listed),
      .ranks = indices->typed_data(), .batch = shape[0], .num_queries = shape[1], .heads = shape[2],
      .table_width = table.dimensions()[1], .width = indices->dimensions().back(), .block_size = block_size,
      .selection = selection_into(scores, indices, sorted), .batch_invariant = batch_invariant,
      .score = widest_loops(most_lanes).score});
}

ffi::Future top_k(ffi::ThreadPool pool, Any x, S32 ranges, ffi::Result<F32> values, ffi::Result<S32> indices,
                  bool sorted) {
  return run(pool, TopK{.x = static_cast<const int32_t*>(x.untyped_data()), .ranges = data_or_null(ranges),
                        .rows = x.dimensions()[0], .width = x.dimensions()[1],
                        .selection = selection_into(values, indices, sorted)});
}

// The result is the first operand's buffer. A row whose page is past the last one is not written.
ffi::Error store(Any, S32 layer, Any rows, S32 page, S32 slot, ffi::Result<Any> pool, Layout layout) {
  Pages pages(*pool, layout, *layer.typed_data());
  int64_t size = rows.dimensions()[2] * ffi::ByteWidth(rows.element_type());
  for (size_t i = 0; i < page.element_count() * pages.heads; i++) {
    int64_t row = i / pages.heads, id = page.typed_data()[row];
    const char* source = static_cast<const char*>(rows.untyped_data()) + i * size;
    if (id < pages.pages) std::memcpy(pages.token(id, i % pages.heads, slot.typed_data()[row]), source, size);
  }
  return ffi::Error::Success();
}

}  // namespace

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    jaxops_attention, attention,
    ffi::Ffi::Bind().Ctx<ffi::ThreadPool>()
        .Arg<F32>().Arg<F32>().Arg<Any>().Arg<Any>().Arg<S32>().Arg<S32>()
        .Arg<F32>().Arg<F32>().Arg<F32>().Arg<F32>().Arg<S32>().Arg<S32>().Arg<S32>().RemainingArgs()
        .Ret<F32>().Ret<F32>().Attr<Layout>("k_layout").Attr<Layout>("v_layout").Attr<float>("soft_cap")
        .Attr<bool>("batch_invariant").Attr<int64_t>("most_lanes"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    jaxops_indexer, indexer,
    ffi::Ffi::Bind().Ctx<ffi::ThreadPool>()
        .Arg<F32>().Arg<F32>().Arg<Any>().Arg<S32>().Arg<S32>().Arg<S32>().Arg<S32>()
        .Arg<S32>().Arg<Any>().Ret<F32>().Ret<S32>()
        .Attr<Layout>("layout").Attr<Layout>("scale_layout").Attr<int64_t>("block_size").Attr<bool>("sorted")
        .Attr<bool>("batch_invariant").Attr<int64_t>("most_lanes"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    jaxops_top_k, top_k,
    ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Arg<Any>().Arg<S32>().Ret<F32>().Ret<S32>()
        .Attr<bool>("sorted"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    jaxops_store, store,
    ffi::Ffi::Bind().Arg<Any>().Arg<S32>().Arg<Any>().Arg<S32>().Arg<S32>()
        .Ret<Any>().Attr<Layout>("layout"));

#pragma GCC visibility pop

}  // namespace jaxops
