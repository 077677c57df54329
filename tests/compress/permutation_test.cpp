// The search for a permutation, and permuted weights on the host and on disk.
#include <algorithm>
#include <cmath>
#include <limits>

#include "compress/quantise.hpp"
#include "formats/weight/conversion.hpp"
#include "formats/weight/slicing.hpp"
#include "models/checkpoint/packed_model.hpp"
#include "models/pack/pack_model.hpp"
#include "reference/linear.hpp"
#include "support/parallel.hpp"
#include "tests/support/catch.hpp"
#include "tests/support/checkpoints.hpp"
#include "tests/support/temporary_folder.hpp"

using namespace nmgen;

namespace {

using Floats = std::vector<float>;

FoundPermutation search(const Floats& values, int64_t k, std::string_view pattern) {
  const DenseRows rows{
      {std::as_bytes(std::span(values))}, {std::ssize(values) / k, k, DType::fp32, Pattern::parse(pattern)}, "w"};
  return search_permutation({&rows, 1});
}

double magnitude(const Floats& values) {
  double sum = 0;
  for (const float value : values) sum += std::abs(value);
  return sum;
}

double kept_fraction(const Floats& values, const Permutation& order, std::string_view pattern) {
  const WeightInfo info{std::ssize(values) / std::ssize(order), std::ssize(order), DType::fp32,
                        Pattern::parse(pattern)};
  const DenseRows rows{{std::as_bytes(std::span(values))}, info, "w"};
  const PackedWeight kept = compress(rows, {.permutation = order, .prune = info.pattern}).weight;
  return magnitude(to_floats(kept.values.bytes, info.dtype)) / magnitude(values);
}

struct PermutedFile {
  void pack(const std::vector<TestTensor>& tensors, std::optional<std::string> quant = {}) const {
    put_checkpoint(source, tensors);
    pack_model(
        {.model = {.path = source, .quant = std::move(quant)}, .output = packed, .prune = {{{2, 4}}}, .permute = true});
  }

  TemporaryFolder folder;
  std::filesystem::path source = folder / "source";
  std::filesystem::path packed = folder / "packed";
};

}  // namespace

TEST_CASE("the search keeps more under every kind of pattern, and says how much") {
  const char* pattern = GENERATE("2:4", "6:8", "3:32", "1:3", "8:32/4x1", "2:4/4x4", "1:2/16x16", "2:4/128x1");
  const int64_t k = GENERATE(128, 203);
  CAPTURE(pattern, k);
  const Floats values = random_floats(70 * k, 1);
  const FoundPermutation found = search(values, k, pattern);
  REQUIRE(std::ranges::is_permutation(found.permutation, identity_permutation(k)));
  const auto [unpermuted, permuted] = found.kept.at(0);
  CHECK(std::abs(unpermuted - kept_fraction(values, identity_permutation(k), pattern)) < 1e-9);
  CHECK(std::abs(permuted - kept_fraction(values, found.permutation, pattern)) < 1e-9);
  CHECK(permuted > unpermuted + 0.001);
}

TEST_CASE("the search finds an order that loses nothing, where the columns' sizes give no hint of it") {
  // Each band uses every column of one half and none of the other, so a group must take alike from both.
  const char* pattern = GENERATE("2:4", "4:8", "2:4/4x1");
  constexpr int k = 128;
  Floats values(8 * k);
  for (int i = 0; i < 8 * k; ++i) values[i] = (i < 4 * k) == (i % k < k / 2) ? 1 : 0;
  const KeptMagnitude kept = search(values, k, pattern).kept.at(0);
  CHECK(kept.unpermuted == 0.5);
  CHECK(kept.permuted == 1);
}

TEST_CASE("the search gathers heavy columns into blocks") {
  constexpr int k = 256;
  Floats values = random_floats(64 * k, 1);
  for (size_t i = 0; i < values.size(); i += 2) values[i] = 0;
  CHECK(search(values, k, "2:4/32x32").kept.at(0).permuted > 1 - 1e-9);
}

TEST_CASE("the search gives the same order on one thread as on all") {
  const Floats values = random_floats(300 * 512, 1);
  Permutation alone;
  parallel_for(2, [&](int64_t task) {  // A loop inside another stays on its thread.
    if (task == 0) alone = search(values, 512, "2:4").permutation;
  });
  CHECK(!alone.empty());
  CHECK(search(values, 512, "2:4").permutation == alone);
}

TEST_CASE("a weight that no order improves is not permuted, and one that is not finite is refused") {
  CHECK(search(to_floats(random_matrix({16, 64, DType::fp32, {2, 4}}), DType::fp32), 64, "2:4").permutation.empty());
  CHECK(search(Floats(64, 1), 16, "2:4").permutation.empty());
  CHECK(search(random_floats(12, 1), 3, "2:4").permutation.empty());
  CHECK(search(Floats(64, 0), 16, "2:4").kept.at(0).permuted == 1);
  Floats values = random_floats(64, 1);
  values[37] = -std::numeric_limits<float>::infinity();
  CHECK_THROWS_WITH(search(values, 16, "2:4"), contains("w cannot be permuted: row 2, column 5 is infinite"));
}

TEST_CASE("a permuted weight unpacks, multiplies, converts and slices in the caller's order") {
  const WeightInfo info{6,   70, DType::fp32, {2, 4}, Quant::parse(GENERATE("none", "w4a16,group=32"), DType::fp32),
                        true};
  const PackedWeight weight = random_weight(info, 1);
  const Permutation order = permutation_of(weight);
  REQUIRE(!std::ranges::is_sorted(order));
  const std::vector<std::byte> dense = unpack_weight(weight);
  const DenseRows stored = DenseRows{{dense}, info}.permuted(order).slice(0, info.n);
  CHECK((copy_of(stored.values.bytes) == unpack_weight(with_permutation(weight, {}))));

  const Floats x = random_floats(2 * info.k, 2);
  const auto found = linear_reference(weight, {.x = x}).values;
  const auto wanted = linear_reference(pack_weight(dense, {info.n, info.k, info.dtype}, "w"), {.x = x}).values;
  CHECK(std::ranges::equal(found, wanted, [](double a, double b) { return std::abs(a - b) < 1e-5; }));

  CHECK(permutation_of(convert_weight(weight, DType::bf16, "w")) == order);
  CHECK((unpack_weight(slice_weight(weight, {3, 6}, {0, 70})) == copy_of(std::span(dense).last(dense.size() / 2))));
  CHECK_THROWS_WITH(slice_weight(weight, {0, 6}, {0, 32}), contains("permuted"));
}

TEST_CASE("a permuted weight's value that cannot be converted or quantised is named by the caller's column") {
  const auto starting_with = [](float value) {
    const Floats row = {value, 1, 0, 0};
    return with_permutation(pack_weight(std::as_bytes(std::span(row)), {1, 4, DType::fp32, {2, 4}}, "w"), {3, 2, 1, 0});
  };
  CHECK_THROWS_WITH(convert_weight(starting_with(1e6), DType::fp16, "w"), contains("row 0, column 3"));
  CHECK_THROWS_WITH(quantise(starting_with(NAN), Quant::parse("w4a16", DType::fp32), {"w"}),
                    contains("row 0, column 3"));
}

TEST_CASE_METHOD(PermutedFile, "a permuted layer comes back from its file with each kept weight where it was") {
  const TestTensor dense = weight_tensor("fc.weight", 600, 512, "dense");  // Of two slabs.
  const TestTensor sparse = weight_tensor("pruned.weight", 8, 64);
  pack({dense, sparse});
  CHECK(PackedReader(packed).info("fc").permuted);
  CHECK(!PackedReader(packed).info("pruned").permuted);

  unpack_model(packed, folder / "back");
  const Floats before = to_floats(dense.bytes, DType::bf16);
  const Floats after = to_floats(Checkpoint(folder / "back").find("fc.weight")->bytes, DType::bf16);
  CHECK(std::ranges::equal(before, after, [](float was, float is) { return is == was || is == 0; }));
  CHECK(std::ranges::count(after, 0) == 600 * 256);
  CHECK(magnitude(after) / magnitude(before) > kept_fraction(before, identity_permutation(512), "2:4"));
}

TEST_CASE_METHOD(PermutedFile, "a gate and its up projection share a permutation") {
  std::vector<TestTensor> tensors;
  for (const char* name : {"mlp.gate_proj.weight", "mlp.up_proj.weight", "mlp.down_proj.weight"}) {
    tensors.push_back(float_tensor(name, {32, 64}, random_floats(32 * 64, tensors.size())));
  }
  pack(tensors, "w8a16-int8");
  const auto order_of = [&](const char* name) { return permutation_of(PackedReader(packed).layer(name).weight); };
  CHECK(order_of("mlp.gate_proj").size() == 64);
  CHECK(order_of("mlp.gate_proj") == order_of("mlp.up_proj"));
  CHECK(order_of("mlp.gate_proj") != order_of("mlp.down_proj"));
}

TEST_CASE_METHOD(PermutedFile, "quants that name columns of x refuse a permutation") {
  const TestTensor dense = weight_tensor("fc.weight", 8, 64, "dense");
  CHECK_THROWS_WITH(pack({dense}, "w4a16,group-ids"), contains("fc: ") && contains("'group-ids'"));
  CHECK_THROWS_WITH(pack({dense}, "w8a8-int8,outliers"), contains("'outliers'"));
}

TEST_CASE_METHOD(PermutedFile,
                 "a permutation written from the format's description is read, and a damaged one refused") {
  const auto read = [&](const Permutation& order) {
    put_checkpoint(
        packed,
        {float_tensor("fc.weight.values", {1, 2}, {1, 2}),
         {{"fc.weight.positions", "U8", {1, 1}}, {std::byte{0 | 1 << 2}}},
         {{"fc.weight.permutation", "I32", {4}}, copy_of(std::as_bytes(std::span(order)))}},
        {{"nmgen.version", "1"},
         {"nmgen.source_metadata", "{}"},
         {"nmgen.layers", R"({"fc.weight": {"n": 1, "k": 4, "dtype": "fp32", "pattern": "2:4", "permuted": true}})"}});
    return to_floats(unpack_weight(PackedReader(packed).layer("fc").weight), DType::fp32);
  };
  CHECK(read({3, 0, 1, 2}) == Floats{2, 0, 0, 1});
  CHECK_THROWS_WITH(read({3, 0, 1, 1}), contains("layer fc is damaged") && contains("column 1 twice"));
  CHECK_THROWS_WITH(read({3, 0, 1, 4}), contains("column 4, which does not exist"));
  CHECK_THROWS_WITH(read({3, 0, 1, -2}), contains("column -2"));
}
