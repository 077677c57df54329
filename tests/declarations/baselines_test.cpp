#include "tests/declarations/checks.hpp"
#include "tuner/bench/cublas_api.hpp"
#include "tuner/bench/cusparselt_api.hpp"

#if __has_include(<cublasLt.h>)
#include <cublasLt.h>

TEST_CASE("cuBLAS is declared as in cublasLt.h") {
  using namespace nmgen::baselines;
  using namespace nmgen::baselines::cublas;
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
  using namespace nmgen::baselines;
  using namespace nmgen::baselines::cusparselt;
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
