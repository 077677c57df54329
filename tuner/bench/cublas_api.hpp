// The part of cublasLt.h that nmgen uses.
#pragma once

#include <array>
#include <cstdint>

#include "generator/compiler/nvidia_library.hpp"
#include "tuner/bench/baseline.hpp"

namespace nmgen::baselines::cublas {

struct Context;
struct Layout;
struct Matmul;
struct Preference;

enum class Result { arch_mismatch = 8, not_supported = 15 };
enum class Compute { fp32 = 68, int32 = 72 };  // Unlike its "fast" variants, fp32 never rounds operands to TF32.
enum class MatmulAttribute { operation_a = 3, fast_accumulation = 25 };
enum class PreferenceAttribute { max_workspace_bytes = 1 };

struct Algorithm {
  std::array<uint64_t, 8> opaque;
};

struct Heuristic {
  Algorithm algorithm;
  size_t workspace_bytes;
  int status;
  float waves;
  std::array<int, 4> reserved;
};

struct Api {
  NvidiaLibrary library;

  const char* (*status_name)(int) = library.function<const char*(int)>("cublasLtGetStatusName");
  EntryPoint<"cublasLtCreate", Context**> create{library};

  EntryPoint<"cublasLtMatrixLayoutCreate", Layout**, DataType, uint64_t, uint64_t, int64_t> create_layout{library};
  EntryPoint<"cublasLtMatrixLayoutDestroy", Layout*> destroy_layout{library};

  EntryPoint<"cublasLtMatmulDescCreate", Matmul**, Compute, DataType> create_matmul{library};
  EntryPoint<"cublasLtMatmulDescSetAttribute", Matmul*, MatmulAttribute, const void*, size_t> set_matmul{library};
  EntryPoint<"cublasLtMatmulDescDestroy", Matmul*> destroy_matmul{library};

  EntryPoint<"cublasLtMatmulPreferenceCreate", Preference**> create_preference{library};
  EntryPoint<"cublasLtMatmulPreferenceSetAttribute", Preference*, PreferenceAttribute, const void*, size_t>
      set_preference{library};
  EntryPoint<"cublasLtMatmulPreferenceDestroy", Preference*> destroy_preference{library};

  EntryPoint<"cublasLtMatmulAlgoGetHeuristic", Context*, Matmul*, Layout*, Layout*, Layout*, Layout*, Preference*, int,
             Heuristic*, int*>
      heuristics{library};
  EntryPoint<"cublasLtMatmul", Context*, Matmul*, const void*, const void*, Layout*, const void*, Layout*, const void*,
             const void*, Layout*, void*, Layout*, const Algorithm*, void*, size_t, Stream>
      multiply{library};
};

}  // namespace nmgen::baselines::cublas
