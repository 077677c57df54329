#include <algorithm>
#include <numeric>
#include <random>
#include <vector>

#include "formats/dtype.hpp"
#include "formats/element.hpp"
#include "nmgen/device.hpp"
#include "runtime/cuda_device.hpp"
#include "tests/support/declarations.hpp"
#include "tuner/peers/cublas_api.hpp"
#include "tuner/peers/cusparselt_api.hpp"
#include "tuner/peers/peer.hpp"

#if __has_include(<cublasLt.h>)
#include <cublasLt.h>

TEST_CASE("cuBLAS is declared as in cublasLt.h") {
  using namespace nmgen::peers;
  using namespace nmgen::peers::cublas;
  CHECK_ENTRY(Api::create, cublasLtCreate);
  CHECK_ENTRY(Api::create_layout, cublasLtMatrixLayoutCreate);
  CHECK_ENTRY(Api::destroy_layout, cublasLtMatrixLayoutDestroy);
  CHECK_ENTRY(Api::create_matmul, cublasLtMatmulDescCreate);
  CHECK_ENTRY(Api::set_matmul, cublasLtMatmulDescSetAttribute);
  CHECK_ENTRY(Api::destroy_matmul, cublasLtMatmulDescDestroy);
  CHECK_ENTRY(Api::create_preference, cublasLtMatmulPreferenceCreate);
  CHECK_ENTRY(Api::set_preference, cublasLtMatmulPreferenceSetAttribute);
  CHECK_ENTRY(Api::destroy_preference, cublasLtMatmulPreferenceDestroy);
  CHECK_ENTRY(Api::heuristics, cublasLtMatmulAlgoGetHeuristic);
  CHECK_ENTRY(Api::multiply, cublasLtMatmul);

  CHECK_CONSTANT(DataType::fp32, CUDA_R_32F);
  CHECK_CONSTANT(DataType::fp16, CUDA_R_16F);
  CHECK_CONSTANT(DataType::bf16, CUDA_R_16BF);
  CHECK_CONSTANT(DataType::int8, CUDA_R_8I);
  CHECK_CONSTANT(DataType::int32, CUDA_R_32I);
  CHECK_CONSTANT(DataType::fp8, CUDA_R_8F_E4M3);
  CHECK_CONSTANT(Operation::none, CUBLAS_OP_N);
  CHECK_CONSTANT(Operation::transpose, CUBLAS_OP_T);
  CHECK_CONSTANT(Result::arch_mismatch, CUBLAS_STATUS_ARCH_MISMATCH);
  CHECK_CONSTANT(Result::not_supported, CUBLAS_STATUS_NOT_SUPPORTED);
  CHECK_CONSTANT(Compute::fp32, CUBLAS_COMPUTE_32F);
  CHECK_CONSTANT(Compute::int32, CUBLAS_COMPUTE_32I);
  CHECK_CONSTANT(MatmulAttribute::fast_accumulation, CUBLASLT_MATMUL_DESC_FAST_ACCUM);
  CHECK_CONSTANT(MatmulAttribute::operation_a, CUBLASLT_MATMUL_DESC_TRANSA);
  CHECK_CONSTANT(PreferenceAttribute::max_workspace_bytes, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES);

  CHECK(sizeof(Algorithm) == sizeof(cublasLtMatmulAlgo_t));
  CHECK(sizeof(Heuristic) == sizeof(cublasLtMatmulHeuristicResult_t));
  CHECK(offsetof(Heuristic, algorithm) == offsetof(cublasLtMatmulHeuristicResult_t, algo));
  CHECK(offsetof(Heuristic, status) == offsetof(cublasLtMatmulHeuristicResult_t, state));
}
#else
TEST_CASE("cuBLAS is declared as in cublasLt.h") { skip("cublasLt.h is not installed"); }
#endif

#if __has_include(<cusparseLt.h>) && __has_include(<cusparse.h>)
#include <cusparseLt.h>

TEST_CASE("cuSPARSELt is declared as in cusparseLt.h") {
  using namespace nmgen::peers;
  using namespace nmgen::peers::cusparselt;
  CHECK_ENTRY(Api::init, cusparseLtInit);
  CHECK_ENTRY(Api::init_dense, cusparseLtDenseDescriptorInit);
  CHECK_ENTRY(Api::init_sparse, cusparseLtStructuredDescriptorInit);
  CHECK_ENTRY(Api::destroy_matrix, cusparseLtMatDescriptorDestroy);
  CHECK_ENTRY(Api::init_matmul, cusparseLtMatmulDescriptorInit);
  CHECK_ENTRY(Api::set_matmul, cusparseLtMatmulDescSetAttribute);
  CHECK_ENTRY(Api::init_selection, cusparseLtMatmulAlgSelectionInit);
  CHECK_ENTRY(Api::init_plan, cusparseLtMatmulPlanInit);
  CHECK_ENTRY(Api::destroy_plan, cusparseLtMatmulPlanDestroy);
  CHECK_ENTRY(Api::workspace_size, cusparseLtMatmulGetWorkspace);
  CHECK_ENTRY(Api::compressed_size, cusparseLtSpMMACompressedSize);
  CHECK_ENTRY(Api::compress, cusparseLtSpMMACompress);
  CHECK_ENTRY(Api::search, cusparseLtMatmulSearch);
  CHECK_ENTRY(Api::multiply, cusparseLtMatmul);

  CHECK_CONSTANT(Operation::none, CUSPARSE_OPERATION_NON_TRANSPOSE);
  CHECK_CONSTANT(Operation::transpose, CUSPARSE_OPERATION_TRANSPOSE);
  CHECK_CONSTANT(Result::arch_mismatch, CUSPARSE_STATUS_ARCH_MISMATCH);
  CHECK_CONSTANT(Result::not_supported, CUSPARSE_STATUS_NOT_SUPPORTED);
  CHECK_CONSTANT(Order::column_major, CUSPARSE_ORDER_COL);
  CHECK_CONSTANT(Order::row_major, CUSPARSE_ORDER_ROW);
  CHECK_CONSTANT(Sparsity::half, CUSPARSELT_SPARSITY_50_PERCENT);
  CHECK_CONSTANT(Compute::fp32, CUSPARSE_COMPUTE_32F);
  CHECK_CONSTANT(Compute::int32, CUSPARSE_COMPUTE_32I);
  CHECK_CONSTANT(MatmulAttribute::uncompressed_matrix, CUSPARSELT_MATMUL_SPARSE_MAT_POINTER);
  CHECK_CONSTANT(Algorithm::standard, CUSPARSELT_MATMUL_ALG_DEFAULT);

  CHECK(sizeof(Context) >= sizeof(cusparseLtHandle_t));
  CHECK(sizeof(Matrix) >= sizeof(cusparseLtMatDescriptor_t));
  CHECK(sizeof(Matmul) >= sizeof(cusparseLtMatmulDescriptor_t));
  CHECK(sizeof(Selection) >= sizeof(cusparseLtMatmulAlgSelection_t));
  CHECK(sizeof(Plan) >= sizeof(cusparseLtMatmulPlan_t));
}
#else
TEST_CASE("cuSPARSELt is declared as in cusparseLt.h") { skip("cusparseLt.h is not installed"); }
#endif

namespace nmgen {
namespace {

std::vector<std::byte> encode(const std::vector<float>& values, DType dtype, Number codes) {
  if (codes == Number::none) return from_floats(values, dtype);
  std::vector<std::byte> bytes(values.size());
  std::ranges::transform(values, bytes.begin(), [&](float value) {
    return static_cast<std::byte>(codes == Number::fp8 ? Fp8::from_float(value) : static_cast<int>(value));
  });
  return bytes;
}

/// The operands are -1, 0 and 1, and k is small, so every sum is exact in every dtype.
void check_product(decltype(make_cublas)& make, DType dtype, Number codes = Number::none) {
  CAPTURE(name_of(dtype), name_of(codes));
  constexpr float scale = 0.5F;
  constexpr int m = 5, padded_m = 16, n = 192, k = 256;
  std::minstd_rand random;
  const auto small = [&] { return static_cast<float>(random() % 3) - 1; };
  std::vector<float> weight(n * k), x(padded_m * k), expected(m * n);
  for (int at = 0; at < n * k; ++at) weight[at] = (at + at / k) % 4 < 2 ? small() : 0;
  for (float& value : x) value = small();
  for (int at = 0; at < m * n; ++at)
    expected[at] = std::inner_product(&x[at / n * k], &x[at / n * k] + k, &weight[at % n * k], 0.0F);

  auto& device = current_device();
  const Buffer device_weight(encode(weight, dtype, codes)), device_x(encode(x, dtype, codes));
  Buffer device_y(padded_m * n * size_of(dtype));
  const auto peer =
      make(device, {device_weight.data(), device_x.data(), device_y.data(), m, n, k, dtype, 1 << 20, codes, scale});
  REQUIRE(peer != nullptr);
  CHECK(peer->copies() > 1);

  device.fill(device_y.data(), std::byte{0x7f}, device_y.size());
  device.record([&](Stream stream) { peer->run(peer->copies() - 1, stream); })->time_microseconds();
  if (peer->integer_sums()) {
    std::vector<int32_t> sums(m * n);
    device.download(std::as_writable_bytes(std::span(sums)), peer->integer_sums());
    CHECK(std::vector<float>(sums.begin(), sums.end()) == expected);
    return;
  }
  for (float& value : expected) value *= scale;
  std::vector<std::byte> y(m * n * size_of(dtype));
  device_y.download(y);
  CHECK(to_floats(y, dtype) == expected);
}

}  // namespace

TEST_CASE("cuBLAS writes row-major y from inside a graph", "[gpu]") {
  if (!has_gpu() || !cublas_path()) return skip("no GPU, or no cuBLAS");
  const Context context;
  for (const auto dtype : {DType::fp32, DType::fp16, DType::bf16}) check_product(make_cublas, dtype);
}

TEST_CASE("cuSPARSELt writes row-major y from inside a graph, and declines what it cannot take", "[gpu]") {
  if (!has_gpu() || !cusparselt_path()) return skip("no GPU, or no cuSPARSELt");
  const Context context;
  for (const auto dtype : {DType::fp16, DType::bf16}) check_product(make_cusparselt, dtype);
  CHECK(make_cusparselt(current_device(), {.m = 1, .n = 64, .k = 64, .dtype = DType::fp32}) == nullptr);
  CHECK(make_cusparselt(current_device(), {.m = 1, .n = 60, .k = 64, .dtype = DType::bf16}) == nullptr);
}

TEST_CASE("cuBLAS multiplies 8-bit codes", "[gpu]") {
  if (!has_gpu() || !cublas_path()) return skip("no GPU, or no cuBLAS");
  const Context context;
  const auto codes = GENERATE(Number::int8, Number::fp8);
  if (codes == Number::fp8 && current_device().target().arch < 89) return skip("the GPU has no fp8");
  check_product(make_cublas, GENERATE(DType::fp16, DType::bf16), codes);
}

TEST_CASE("cuSPARSELt multiplies 8-bit codes, in multiples of 32", "[gpu]") {
  if (!has_gpu() || !cusparselt_path()) return skip("no GPU, or no cuSPARSELt");
  const Context context;
  const auto codes = GENERATE(Number::int8, Number::fp8);
  if (codes == Number::fp8 && current_device().target().arch < 89) return skip("the GPU has no fp8");
  CHECK(make_cusparselt(current_device(), {.m = 1, .n = 48, .k = 64, .codes = codes}) == nullptr);
  check_product(make_cusparselt, GENERATE(DType::fp16, DType::bf16), codes);
}

}  // namespace nmgen
