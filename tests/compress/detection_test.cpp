#include "compress/detection.hpp"

#include <algorithm>

#include "tests/support/catch.hpp"
#include "tests/support/checkpoints.hpp"

using namespace nmgen;

namespace {

std::string detected(const std::vector<std::byte>& dense, int64_t n, int64_t k, DType dtype = DType::bf16) {
  return detect_pattern({{dense}, {n, k, dtype}}, dtype).text();
}

std::string detected(std::string_view pattern, int64_t n, int64_t k) {
  return detected(weight_tensor("w", n, k, pattern).bytes, n, k);
}

}  // namespace

TEST_CASE("a weight that fills a pattern is detected as that pattern") {
  const char* pattern = GENERATE("2:4", "1:4", "2:8", "4:8", "6:8", "3:32", "16:32", "5:64", "8:32/32x1", "2:4/4x4",
                                 "1:4/1x8", "1:8/128x2", "dense");
  CHECK(detected(pattern, 1100, 1024) == pattern);
}

TEST_CASE("detection prefers 2:4, and calls a weight dense if it would shrink by under 15%") {
  CHECK(detected("1:2", 64, 256) == "2:4");
  CHECK(detected("2:4/32x1", 64, 256) == "2:4");
  for (const int64_t k : {9, 17, 37, 4304}) CHECK(detected("2:4", 37, k) == "2:4");
  CHECK(detected("7:8", 64, 256) == "dense");
  CHECK(detected("dense", 1, 1) == "dense");
  CHECK(detected("dense", 9, 2) == "dense");
  CHECK(detected(std::vector<std::byte>(2048), 1, 1024) == "1:64/1x16");
}

TEST_CASE("detection reads every value: one stray weight counts, and negative zero does not") {
  std::vector<float> values = to_floats(weight_tensor("w", 300, 200).bytes, DType::bf16);
  std::ranges::replace(values, 0.0F, -0.0F);
  CHECK(detected(from_floats(values, DType::fp32), 300, 200, DType::fp32) == "2:4");
  const std::vector<float> four_adjacent = {1, 1, 1, 1, 0, 0, 0, 0};
  std::ranges::copy(four_adjacent, values.end() - 8);
  CHECK(detected(from_floats(values, DType::fp16), 300, 200, DType::fp16) == "4:8");
}

TEST_CASE("an unstructured weight gets an N:M that it fits") {
  std::vector<float> values = random_floats(200 * 640, 1);
  std::ranges::replace_if(
      values, [](float value) { return value < 1.3F; }, 0.0F);
  const auto dense = from_floats(values, DType::fp32);
  Pattern pattern = detect_pattern({{dense}, {200, 640}}, DType::fp32);
  CHECK(pattern.group == 64);
  CHECK(unpack_weight(pack_weight(dense, {200, 640, DType::fp32, pattern}, "w")) == dense);
  --pattern.keep;
  CHECK_THROWS(pack_weight(dense, {200, 640, DType::fp32, pattern}, "w"));
}
