// The one way from dense rows to a packed weight.
#include "compress/compress.hpp"

#include "tests/support/catch.hpp"
#include "tests/support/values.hpp"

using namespace nmgen;

namespace {

using Floats = std::vector<float>;

DenseRows row_of(const Floats& values) {
  return {SharedBytes::own(from_floats(values, DType::fp32)), {1, std::ssize(values)}, "w"};
}

Floats values_of(const Compressed& result) { return to_floats(unpack_weight(result.weight), result.weight.info.dtype); }

}  // namespace

TEST_CASE("the stored pattern is the one that is named, or else that of pruning, or else the rows' own") {
  const DenseRows rows = row_of({1, 0, 0, 2, 0, 3, 4, 0});
  const auto stored = [&](const CompressOptions& options) {
    return compress(rows, options).weight.info.pattern.text();
  };
  CHECK(stored({}) == "2:4");
  CHECK(stored({.prune = Pattern{1, 4}}) == "1:4");
  CHECK(stored({.prune = Pattern{1, 4}, .pattern = Pattern{3, 8}}) == "3:8");
  CHECK_THROWS_WITH(stored({.pattern = Pattern{1, 4}}), contains("w is not 1:4: row 0, columns 0 to 3"));
}

TEST_CASE("pruning ranks any scores, in the permuted order, and its loss is that of the weights") {
  const DenseRows rows = row_of({1, 2, 2, 4});
  const Compressed result = compress(
      rows,
      {.permutation = {0, 2, 1, 3}, .prune = Pattern{1, 2}, .scores = row_of({9, 8, 1, 1}), .dtype = DType::bf16});
  CHECK(result.weight.info.dtype == DType::bf16);
  CHECK(values_of(result) == Floats{1, 2, 0, 0});
  CHECK(result.pruning.share_removed() == 0.5);
  CHECK(result.pruning.relative() == std::sqrt(20.0 / 25));
}

TEST_CASE("a weight of many slabs has one tensor scale, and its errors name the row of the whole") {
  Floats values(3 << 18, 1);
  values.back() = 127;
  const auto quantised = [&] {
    const DenseRows rows{{std::as_bytes(std::span(values))}, {768, 1024}, "w"};
    return compress(rows, {.quant = Quant::parse("w8a16-int8,tensor", DType::fp32)});
  };
  CHECK((values_of(quantised()) == values));
  values.back() = INFINITY;
  CHECK_THROWS_WITH(quantised(), contains("w: row 767, column 1023 is infinite"));
}
