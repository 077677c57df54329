// Values, patterns and packed weights in memory.
#include <algorithm>
#include <atomic>
#include <cmath>
#include <limits>
#include <map>
#include <numeric>

#include "compress/pruning.hpp"
#include "formats/weight/check.hpp"
#include "formats/weight/linear_spec.hpp"
#include "formats/weight/sparsity.hpp"
#include "support/errors.hpp"
#include "support/parallel.hpp"
#include "tests/support/catch.hpp"
#include "tests/support/values.hpp"

using namespace nmgen;

namespace {

using Floats = std::vector<float>;

WeightInfo info_of(int64_t n, int64_t k, std::string_view pattern, DType dtype = DType::fp32) {
  return {n, k, dtype, Pattern::parse(pattern)};
}

PackedWeight packed(const Floats& values, const WeightInfo& info) {
  return pack_weight(from_floats(values, info.dtype), info, "w");
}

Floats pruned(const Floats& values, const WeightInfo& info) {
  return to_floats(unpack_weight(pack_rows({{from_floats(values, info.dtype)}, info, "w"}, largest_blocks)),
                   info.dtype);
}

std::vector<int> position_bytes(const PackedWeight& weight) {
  std::vector<int> bytes;
  for (const std::byte byte : weight.metadata.bytes) bytes.push_back(static_cast<int>(byte));
  return bytes;
}

}  // namespace

TEST_CASE("names are read back, and impossible patterns are refused with the reason") {
  for (const char* text : {"2:4", "3:7", "8:32/32x1", "63:64/128x128", "dense"}) {
    CHECK(Pattern::parse(text).text() == text);
  }
  CHECK(Pattern::parse("2:4/1x1").text() == "2:4");
  CHECK(Pattern::parse("4:4/2x2") == Pattern{});
  for (const char* text : {"", "2", "2:", "2:4/", "2:4/4", "2:4x", "2:4/1x1x", "a:b", "2:99999999999"}) {
    CHECK_THROWS_WITH(Pattern::parse(text), contains("is not a pattern"));
  }
  for (const char* text : {"0:4", "5:4", "-1:4", "0:0", "2:65", "2:4/0x1", "2:4/1x129"}) {
    CHECK_THROWS_WITH(Pattern::parse(text), contains("is impossible"));
  }
  CHECK(parse_dtype("bf16") == DType::bf16);
  CHECK_THROWS_WITH(parse_dtype("int8"), contains("fp32, fp16 or bf16"));
  CHECK(name_of(parse_activation("gelu_tanh")) == "gelu_tanh");
  CHECK_THROWS_WITH(parse_activation("swish"), contains("silu"));
}

TEST_CASE("parallel_for visits everything once, may nest, and rethrows the first failure") {
  std::atomic<int64_t> sum = 0;
  parallel_for(30, [&](int64_t i) { parallel_for(30, [&](int64_t j) { sum += 30 * i + j; }); });
  CHECK(sum == 900 * 899 / 2);
  const auto fail_from_7 = [](int64_t i) {
    if (i >= 7) fail("at {}", i);
  };
  CHECK_THROWS_WITH(parallel_for(1000, fail_from_7), "at 7");
}

TEST_CASE("positions are ascending indices or a mask, lowest bit first and unpadded") {
  CHECK(position_bytes(packed({0, 1, 0, 2, 3, 0, 4, 0, 0, 0, 5, 6}, info_of(1, 12, "2:4"))) == std::vector{0x8d, 0x0e});
  CHECK(position_bytes(packed({1, 0, 1, 1, 0, 1, 1, 1}, info_of(1, 8, "3:4"))) == std::vector{0xed});
  const Floats thrice_three_bits = {0, 0, 0, 0, 1, 0, 1, 0, 0, 0, 0, 0, 0, 0, 1};
  CHECK(position_bytes(packed(thrice_three_bits, info_of(1, 15, "1:5"))) == std::vector{0x0c, 0x01});
}

TEST_CASE("weights of any size, pattern and dtype pack and unpack bit for bit") {
  const char* pattern = GENERATE("2:4", "dense", "1:2", "3:7", "6:8", "3:32", "40:64", "5:33", "8:32/32x1", "2:5/3x7");
  const int64_t k = GENERATE(0, 1, 37, 64, 4304);
  const WeightInfo info = info_of(37, k, pattern, GENERATE(DType::fp32, DType::fp16, DType::bf16));
  CAPTURE(pattern, k);
  const PackedWeight weight = random_weight(info, 5);
  check_weight(weight, "w");
  const std::vector<std::byte> dense = unpack_weight(weight);
  for (const PackedWeight& again : {pack_weight(dense, info, "w"), pack_rows({{dense}, info, "w"}, largest_blocks)}) {
    CHECK(std::ranges::equal(again.values.bytes, weight.values.bytes));
    CHECK(std::ranges::equal(again.metadata.bytes, weight.metadata.bytes));
  }
}

TEST_CASE("groups with few non-zeros, empty rows and negative zeros pack, and come back as +0") {
  const WeightInfo info = info_of(2, 5, "2:4", DType::bf16);
  const PackedWeight weight = packed({-0.0F, -0.0F, -0.0F, 7, 8, 0, -0.0F, 0, 0, 0}, info);
  check_weight(weight, "w");
  CHECK(copy_of(weight.values.bytes) == from_floats(Floats{0, 7, 8, 0, 0, 0, 0, 0}, info.dtype));
  CHECK(unpack_weight(weight) == from_floats(Floats{0, 0, 0, 7, 8, 0, 0, 0, 0, 0}, info.dtype));
}

TEST_CASE("a weight that breaks its pattern is refused with its row and columns") {
  const Floats values = {1, 1, 0, 0, 1, 0, 0, /**/ 1, 0, 1, 0, 1, 1, 1};
  CHECK_THROWS_WITH(packed(values, info_of(2, 7, "2:4")), contains("w is not 2:4: row 1, columns 4 to 6 hold 3"));
  CHECK_THROWS_WITH(packed(values, info_of(2, 7, "2:4/2x1")), contains("rows 0 to 1, columns 0 to 3 hold 3"));
  CHECK_THROWS_WITH(packed(values, info_of(2, 8, "2:4")), contains("56 bytes"));
}

TEST_CASE("damaged positions are found") {
  const auto check = [](const WeightInfo& info, int positions) {
    const auto ones = from_floats(Floats(info.values_per_row(), 1), info.dtype);
    check_weight({info, SharedBytes::own(ones), SharedBytes::own({static_cast<std::byte>(positions)})}, "w");
  };
  CHECK_NOTHROW(check(info_of(1, 8, "2:4"), 0x44));
  CHECK_THROWS_WITH(check(info_of(1, 8, "2:4"), 0x54), contains("row 0, group 1"));  // Repeated.
  CHECK_THROWS_WITH(check(info_of(1, 8, "2:4"), 0x41), contains("row 0, group 0"));  // Descending.
  CHECK_THROWS_WITH(check(info_of(1, 5, "1:5"), 0x05), contains("damaged"));         // Outside the group.
  CHECK_THROWS_WITH(check(info_of(1, 4, "3:4"), 0x0f), contains("damaged"));         // Too many.
  CHECK_THROWS_WITH(check(info_of(1, 3, "2:4"), 0x0c), contains("beyond its last column"));
}

TEST_CASE("pruning keeps the largest magnitudes and the first of equals, and refuses NaN") {
  CHECK(pruned({1, -5, 3, 2, 4, 4, -4, 4, 9}, info_of(1, 9, "2:4")) == Floats{0, -5, 3, 0, 4, 4, 0, 0, 9});
  CHECK(pruned({9, 0, 3, -3, /**/ 0, 1, 3, 3}, info_of(2, 4, "1:2/2x2")) == Floats{0, 0, 3, -3, 0, 0, 3, 3});
  CHECK_THROWS_WITH(pruned({1, 2, 3, NAN}, info_of(2, 2, "1:2")), contains("row 1, column 1 is NaN"));
}

TEST_CASE("random weights follow their seed, have unit gain, and use every position alike") {
  const WeightInfo info = info_of(300, 800, "2:4", DType::fp16);
  CHECK(random_matrix(info, 1) == random_matrix(info, 1));
  CHECK(random_matrix(info, 1) != random_matrix(info, 2));
  const PackedWeight weight = random_weight(info, 1);
  const Floats values = to_floats(weight.values.bytes, info.dtype);
  CHECK(std::ranges::count(values, 0.0F) == 0);
  CHECK(std::abs(std::inner_product(values.begin(), values.end(), values.begin(), 0.0) / 300 - 1) < 0.02);
  std::map<int, int> uses;
  for (const int byte : position_bytes(weight)) ++uses[byte & 15];
  CHECK(uses.size() == 6);
  for (const auto& [nibble, count] : uses) CHECK(std::abs(count - 5000) < 300);
}
