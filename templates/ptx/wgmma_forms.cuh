// Writes out the forms of wgmma. Each takes NVRTC time to read, used or not, so they are spread over several headers.
#pragma once

#include "base.cuh"

namespace kernels::ptx {

/// `Weights` is a descriptor or a fragment. If this is incomplete, the header with that form is not included.
template <class T, bool Sparse, class Weights>
struct WgmmaForm;

// The instruction lists its accumulators one by one, so each width is generated from their operand numbers. `f` gets
// them in eights, and `g` gets the next eight, which are the inputs'.
// clang-format off
#define NMGEN_NOTHING(...)
#define NMGEN_KEEP(...) __VA_ARGS__
#define NMGEN_OPERANDS_16(f, g) f(NMGEN_NOTHING, 0, 1, 2, 3, 4, 5, 6, 7) g(NMGEN_KEEP, 8, 9, 10, 11, 12, 13, 14, 15)
#define NMGEN_OPERANDS_32(f, g) NMGEN_OPERANDS_16(f, f) g(NMGEN_KEEP, 16, 17, 18, 19, 20, 21, 22, 23)
#define NMGEN_OPERANDS_48(f, g) NMGEN_OPERANDS_32(f, f) g(NMGEN_KEEP, 24, 25, 26, 27, 28, 29, 30, 31)
#define NMGEN_OPERANDS_64(f, g) NMGEN_OPERANDS_48(f, f) g(NMGEN_KEEP, 32, 33, 34, 35, 36, 37, 38, 39)
#define NMGEN_OPERANDS_80(f, g) NMGEN_OPERANDS_64(f, f) g(NMGEN_KEEP, 40, 41, 42, 43, 44, 45, 46, 47)
#define NMGEN_OPERANDS_96(f, g) NMGEN_OPERANDS_80(f, f) g(NMGEN_KEEP, 48, 49, 50, 51, 52, 53, 54, 55)
#define NMGEN_OPERANDS_112(f, g) NMGEN_OPERANDS_96(f, f) g(NMGEN_KEEP, 56, 57, 58, 59, 60, 61, 62, 63)
#define NMGEN_OPERANDS_128(f, g) NMGEN_OPERANDS_112(f, f) g(NMGEN_KEEP, 64, 65, 66, 67, 68, 69, 70, 71)
#define NMGEN_OPERANDS_144(f, g) NMGEN_OPERANDS_128(f, f) g(NMGEN_KEEP, 72, 73, 74, 75, 76, 77, 78, 79)
#define NMGEN_OPERANDS_160(f, g) NMGEN_OPERANDS_144(f, f) g(NMGEN_KEEP, 80, 81, 82, 83, 84, 85, 86, 87)
#define NMGEN_OPERANDS_176(f, g) NMGEN_OPERANDS_160(f, f) g(NMGEN_KEEP, 88, 89, 90, 91, 92, 93, 94, 95)
#define NMGEN_OPERANDS_192(f, g) NMGEN_OPERANDS_176(f, f) g(NMGEN_KEEP, 96, 97, 98, 99, 100, 101, 102, 103)
#define NMGEN_OPERANDS_208(f, g) NMGEN_OPERANDS_192(f, f) g(NMGEN_KEEP, 104, 105, 106, 107, 108, 109, 110, 111)
#define NMGEN_OPERANDS_224(f, g) NMGEN_OPERANDS_208(f, f) g(NMGEN_KEEP, 112, 113, 114, 115, 116, 117, 118, 119)
#define NMGEN_OPERANDS_240(f, g) NMGEN_OPERANDS_224(f, f) g(NMGEN_KEEP, 120, 121, 122, 123, 124, 125, 126, 127)
#define NMGEN_OPERANDS_256(f, g) NMGEN_OPERANDS_240(f, f) g(NMGEN_KEEP, 128, 129, 130, 131, 132, 133, 134, 135)
#define NMGEN_EACH_WIDTH(f, ...)                                                                                    \
  f(16, __VA_ARGS__) f(32, __VA_ARGS__) f(48, __VA_ARGS__) f(64, __VA_ARGS__) f(80, __VA_ARGS__) f(96, __VA_ARGS__) \
      f(112, __VA_ARGS__) f(128, __VA_ARGS__) f(144, __VA_ARGS__) f(160, __VA_ARGS__) f(176, __VA_ARGS__)           \
          f(192, __VA_ARGS__) f(208, __VA_ARGS__) f(224, __VA_ARGS__) f(240, __VA_ARGS__) f(256, __VA_ARGS__)

#define NMGEN_NAME_SUMS(if_later, a, b, c, d, e, f, g, h) \
  if_later(", ") "%" #a ", %" #b ", %" #c ", %" #d ", %" #e ", %" #f ", %" #g ", %" #h
#define NMGEN_BIND_SUMS(kind, if_later, a, b, c, d, e, f, g, h)                                                \
  if_later(, ) kind(accum[a]), kind(accum[b]), kind(accum[c]), kind(accum[d]), kind(accum[e]), kind(accum[f]), \
      kind(accum[g]), kind(accum[h])
#define NMGEN_FLOAT_ACCUM(...) NMGEN_BIND_SUMS("+f", __VA_ARGS__)
#define NMGEN_INT_ACCUM(...) NMGEN_BIND_SUMS("+r", __VA_ARGS__)

// `name_inputs` closes the list of accumulators. `options` follow the operand that says whether to keep the old ones.
#define NMGEN_WGMMA_WIDTH(width, kind, depth_and_types, name_inputs, options, bind_accum, ...) \
  if constexpr (Count == width / 2)                                                            \
    asm volatile("wgmma.mma_async" kind ".sync.aligned.m64n" #width depth_and_types            \
                 " {" NMGEN_OPERANDS_##width(NMGEN_NAME_SUMS, name_inputs) options ";"         \
                 : NMGEN_OPERANDS_##width(bind_accum, NMGEN_NOTHING)                           \
                 : "l"(x), "r"(metadata), "n"(Selector), "n"(Fresh ? 0 : 1), __VA_ARGS__);
#define NMGEN_WGMMA_FORM(T, sparse, Weights, ...)                                                      \
  template <>                                                                                          \
  struct WgmmaForm<T, sparse, Weights> {                                                               \
    template <int Selector, bool Fresh, int Count>                                                     \
    static void start(AccumulatorOf<T> (&accum)[Count], const Weights& weights, u64 x, u32 metadata) { \
      static_assert(Count % 8 == 0 && Count <= 128 && Selector < sizeof(T));                           \
      NMGEN_EACH_WIDTH(NMGEN_WGMMA_WIDTH, __VA_ARGS__)                                                 \
    }                                                                                                  \
  };

#define NMGEN_NAME_DENSE(_, x, metadata, selector, keeps, weights, ...) "}, %" #weights ", %" #x ", %" #keeps
#define NMGEN_NAME_SPARSE(_, x, metadata, selector, keeps, weights, ...) \
  "}, %" #weights ", %" #x ", %" #metadata ", %" #selector ", %" #keeps
#define NMGEN_WGMMA_FROM_SHARED(T, depth, sparse_depth, types, options, bind_accum)                     \
  NMGEN_WGMMA_FORM(T, false, u64, "", depth types, NMGEN_NAME_DENSE, options, bind_accum, "l"(weights)) \
  NMGEN_WGMMA_FORM(T, true, u64, ".sp", sparse_depth types, NMGEN_NAME_SPARSE, options, bind_accum, "l"(weights))
// clang-format on

}  // namespace kernels::ptx
