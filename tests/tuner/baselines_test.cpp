#include <algorithm>
#include <numeric>
#include <random>
#include <vector>

#include "formats/numbers/codecs.hpp"
#include "formats/numbers/number_format.hpp"
#include "nmgen/device.hpp"
#include "runtime/cuda/cuda_device.hpp"
#include "tests/support/catch.hpp"
#include "tuner/bench/baseline.hpp"

namespace nmgen {
namespace {

std::vector<std::byte> encode(const std::vector<float>& values, DType dtype, const NumberFormat* codes) {
  return from_floats(values, codes == nullptr ? format_of(dtype) : codes);
}

/// The operands are -1, 0 and 1, and k is small, so every sum is exact in every dtype.
void check_product(decltype(make_cublas)& make, DType dtype, const NumberFormat* codes = nullptr) {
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
  const auto baseline =
      make(device, {device_weight.data(), device_x.data(), device_y.data(), m, n, k, dtype, 1 << 20, codes, scale});
  REQUIRE(baseline != nullptr);
  CHECK(baseline->copies() > 1);

  device.fill(device_y.data(), std::byte{0x7f}, device_y.size());
  device.record([&](Stream stream) { baseline->run(baseline->copies() - 1, stream); })->time_microseconds();
  if (baseline->integer_sums()) {
    std::vector<int32_t> sums(m * n);
    device.download(std::as_writable_bytes(std::span(sums)), baseline->integer_sums());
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
  const auto codes = GENERATE(numbers::int8, numbers::fp8);
  if (codes == numbers::fp8 && current_device().target().arch < 89) return skip("the GPU has no fp8");
  check_product(make_cublas, GENERATE(DType::fp16, DType::bf16), codes);
}

TEST_CASE("cuSPARSELt multiplies 8-bit codes, in multiples of 32", "[gpu]") {
  if (!has_gpu() || !cusparselt_path()) return skip("no GPU, or no cuSPARSELt");
  const Context context;
  const auto codes = GENERATE(numbers::int8, numbers::fp8);
  if (codes == numbers::fp8 && current_device().target().arch < 89) return skip("the GPU has no fp8");
  CHECK(make_cusparselt(current_device(), {.m = 1, .n = 48, .k = 64, .codes = codes}) == nullptr);
  check_product(make_cusparselt, GENERATE(DType::fp16, DType::bf16), codes);
}

}  // namespace nmgen
