// Several weights as the rows of one.
#include "formats/weight/packing.hpp"
#include "formats/weight/slicing.hpp"
#include "reference/random_weight.hpp"
#include "tests/support/catch.hpp"

using namespace nmgen;

namespace {

WeightInfo info_of(int64_t n, std::string_view pattern = "2:4", std::string_view quant = "none") {
  return {n, 128, DType::bf16, Pattern::parse(pattern), Quant::parse(quant, DType::bf16)};
}

}  // namespace

TEST_CASE("a stack holds the rows of its weights, and gives each back") {
  const auto [pattern, quant] = GENERATE(table<std::string, std::string>(
      {{"2:4", "none"}, {"8:32/32x1", "none"}, {"2:4", "w4a16,group=32,zero-points"}, {"dense", "w8a8-fp8,block"}}));
  const std::vector weights = {random_weight(info_of(256, pattern, quant), 1),
                               random_weight(info_of(100, pattern, quant), 2)};
  const PackedWeight whole = stack_weights(weights).value_or(PackedWeight{});
  std::vector<std::byte> rows = unpack_weight(weights[0]);
  const std::vector<std::byte> last_rows = unpack_weight(weights[1]);
  rows.insert(rows.end(), last_rows.begin(), last_rows.end());
  CHECK(unpack_weight(whole) == rows);
  CHECK(unpack_weight(unstack_weight(whole, 256, 100)) == last_rows);
  CHECK_THROWS_WITH(unstack_weight(whole, 256, 101), contains("356 rows"));
}

TEST_CASE("weights do not stack if they differ in what all rows share") {
  const auto stacks = [](const WeightInfo& first, const WeightInfo& second) {
    return stack_weights(std::vector{random_weight(first, 1), random_weight(second, 2)}).has_value();
  };
  const WeightInfo grouped = info_of(64, "2:4", "w4a16,group=32,group-ids");
  CHECK(!stacks(grouped, grouped));
  CHECK(!stacks(info_of(64), info_of(64, "1:4")));
  CHECK(!stacks(info_of(48, "8:32/32x1"), info_of(64, "8:32/32x1")));
}

TEST_CASE("tensor scales that differ are an obstacle, unless a gated layer widens them to rows") {
  const PackedLayer gate{random_weight(info_of(8, "2:4", "w8a16-int8,tensor"), 1)};
  const PackedLayer up{random_weight(gate.weight.info, 2)};
  CHECK_THAT(stacking_obstacle(gate, up, true, "gate", "up"), contains("gate and up have different tensor scales"));
  CHECK(stacking_obstacle(gate, gate, true).empty());
  CHECK(stack_layers(gate, up, "gate", "up").weight.info.quant.scales == ScaleShape::channel);
}
