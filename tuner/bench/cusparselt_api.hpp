// The part of cusparseLt.h that nmgen uses. All of it is in version 0.6 and later.
#pragma once

#include <array>
#include <cstdint>

#include "generator/compiler/nvidia_library.hpp"
#include "tuner/bench/baseline.hpp"

namespace nmgen::baselines::cusparselt {

/// The caller holds the library's objects, whose size differs between versions: 512 bytes in 0.8, and over 10 KB in
/// earlier ones. They refer to one another by address.
struct Opaque {
  Opaque() = default;
  Opaque(const Opaque&) = delete;
  Opaque& operator=(const Opaque&) = delete;

  alignas(64) std::array<std::byte, 32768> bytes{};
};

struct Context : Opaque {};
struct Matrix : Opaque {};
struct Matmul : Opaque {};
struct Selection : Opaque {};
struct Plan : Opaque {};

enum class Result { arch_mismatch = 4, not_supported = 10 };
enum class Order { column_major = 1, row_major = 2 };
enum class Sparsity { half = 0 };
enum class Compute { int32 = 0, fp32 = 2 };
enum class MatmulAttribute { uncompressed_matrix = 9 };
enum class Algorithm { standard = 0 };

struct Api {
  NvidiaLibrary library;

  EntryPoint<"cusparseLtInit", Context*> init{library};

  EntryPoint<"cusparseLtDenseDescriptorInit", const Context*, Matrix*, int64_t, int64_t, int64_t, uint32_t, DataType,
             Order>
      init_dense{library};
  EntryPoint<"cusparseLtStructuredDescriptorInit", const Context*, Matrix*, int64_t, int64_t, int64_t, uint32_t,
             DataType, Order, Sparsity>
      init_sparse{library};
  EntryPoint<"cusparseLtMatDescriptorDestroy", const Matrix*> destroy_matrix{library};

  EntryPoint<"cusparseLtMatmulDescriptorInit", const Context*, Matmul*, Operation, Operation, const Matrix*,
             const Matrix*, const Matrix*, const Matrix*, Compute>
      init_matmul{library};
  EntryPoint<"cusparseLtMatmulDescSetAttribute", const Context*, Matmul*, MatmulAttribute, const void*, size_t>
      set_matmul{library};
  EntryPoint<"cusparseLtMatmulAlgSelectionInit", const Context*, Selection*, const Matmul*, Algorithm> init_selection{
      library};

  EntryPoint<"cusparseLtMatmulPlanInit", const Context*, Plan*, const Matmul*, const Selection*> init_plan{library};
  EntryPoint<"cusparseLtMatmulPlanDestroy", const Plan*> destroy_plan{library};
  EntryPoint<"cusparseLtMatmulGetWorkspace", const Context*, const Plan*, size_t*> workspace_size{library};

  EntryPoint<"cusparseLtSpMMACompressedSize", const Context*, const Plan*, size_t*, size_t*> compressed_size{library};
  EntryPoint<"cusparseLtSpMMACompress", const Context*, const Plan*, const void*, void*, void*, Stream> compress{
      library};

  EntryPoint<"cusparseLtMatmulSearch", const Context*, Plan*, const void*, const void*, const void*, const void*,
             const void*, void*, void*, Stream*, int32_t>
      search{library};
  EntryPoint<"cusparseLtMatmul", const Context*, const Plan*, const void*, const void*, const void*, const void*,
             const void*, void*, void*, Stream*, int32_t>
      multiply{library};
};

}  // namespace nmgen::baselines::cusparselt
