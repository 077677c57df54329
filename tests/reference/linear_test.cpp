// The float64 product, and what its bounds let through.
#include "reference/linear.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "compress/activations.hpp"
#include "compress/quantise.hpp"
#include "formats/weight/linear_spec.hpp"
#include "tests/support/catch.hpp"
#include "tests/support/values.hpp"

using namespace nmgen;

namespace {

using Floats = std::vector<float>;

PackedWeight packed(const Floats& values, const WeightInfo& info) {
  return pack_weight(from_floats(values, info.dtype), info, "w");
}

WeightInfo quantised_info(std::string_view quant) {
  return {64, 4096, DType::bf16, {}, Quant::parse(quant, DType::bf16)};
}

std::string fault_of(const Reference& reference, const std::vector<int>& order, const Floats& y) {
  return compare(reference, order, from_floats(y, reference.dtype), reference.row_length).fault;
}

std::string fault_of(const Reference& reference, const Floats& y) {
  return fault_of(reference, indices_below(std::ssize(y) / reference.row_length), y);
}

/// A model of Hopper's sum: an instruction cuts its 32 products and the sum to 13 bits below the largest of them.
double sum_in_13_bits(const float* a, const float* b, int64_t count) {
  double sum = 0;
  for (int64_t first = 0; first < count; first += 32) {
    double largest = std::abs(sum);
    for (int64_t i = first; i < first + 32; ++i) largest = std::max<double>(largest, std::abs(a[i] * b[i]));
    const double step = std::ldexp(1, std::ilogb(largest) - 13);
    double steps = std::trunc(sum / step);
    for (int64_t i = first; i < first + 32; ++i) steps += std::trunc(a[i] * b[i] / step);
    sum = steps * step;
  }
  return sum;
}

}  // namespace

TEST_CASE("activations have their known values") {
  CHECK(activate(Activation::relu, -1) == 0);
  CHECK(std::abs(activate(Activation::gelu, 1) - 0.8413447461) < 1e-9);
  CHECK(std::abs(activate(Activation::gelu_tanh, 1) - 0.8411919906) < 1e-9);
  CHECK(std::abs(activate(Activation::silu, -1) + 0.2689414214) < 1e-9);
}

TEST_CASE("the reference accepts a plain fp32 computation of the whole epilogue") {
  const DType dtype = GENERATE(DType::fp32, DType::fp16, DType::bf16);
  const WeightInfo info{38, 333, dtype, Pattern::parse(GENERATE("2:4", "dense", "2:5/3x7"))};
  const bool gated = GENERATE(false, true);
  const int64_t columns = gated ? info.n / 2 : info.n;
  const std::vector<int> order = indices_below(19);
  const Floats w = to_floats(random_matrix(info), dtype);
  const Floats x = random_floats(19 * info.k, 2);
  const Floats bias = random_floats(info.n, 3);
  const Floats residual = random_floats(19 * columns, 4);

  Floats y = residual;
  for (const int row : order) {
    const auto sum = [&](int64_t i) {
      return std::inner_product(&w[i * info.k], &w[i * info.k] + info.k, &x[row * info.k], bias[i]);
    };
    for (int64_t i = 0; i < columns; ++i) {
      y[row * columns + i] += static_cast<float>(activate(Activation::silu, sum(i))) * (gated ? sum(columns + i) : 1);
    }
  }
  const Reference reference = linear_reference(random_weight(info, 1), {x, bias, residual, Activation::silu, gated});
  CHECK_THAT(fault_of(reference, order, y), no_fault());
  y[3 * columns + 5] += 0.25F;
  CHECK_THAT(fault_of(reference, order, y), contains("row 3, column 5"));
}

TEST_CASE("compare finds one wrong element among repeated rows, a NaN, and a small error everywhere") {
  const Floats x = {1, 2};
  const Reference reference = linear_reference(packed({1, 1.5}, {2, 1, DType::bf16}), {x});
  CHECK_THAT(fault_of(reference, {1, 0, 1}, {2, 3, 1, 1.5, 2, 3}), no_fault());
  CHECK_THAT(fault_of(reference, {1, 0, 1}, {2, 3, 1, 1.5, 2, 4}), contains("row 2, column 1: got 4, wanted 3"));
  CHECK_THAT(fault_of(reference, {0}, {NAN, 1.5}), contains("got nan"));
  CHECK_THAT(fault_of(reference, {0}, {1 + 0x1p-7F, 1.5F + 0x1p-7F}), contains("relative error"));
  const std::vector order = {0, 1};
  CHECK_THAT(compare(reference, order, from_floats(Floats{1, 1.5, 99, 2, 3}, DType::bf16), 3).fault, no_fault());
  CHECK_THROWS_WITH(fault_of(reference, order, {1, 1.5}), contains("too few"));
}

TEST_CASE("an output that cancels is judged by its terms") {
  const Floats x = {1, 1};
  const Reference reference = linear_reference(packed({1, -1}, {1, 2, DType::fp32}), {x});
  CHECK_THAT(fault_of(reference, {0}, {0x1p-24F}), no_fault());
  CHECK_FALSE(fault_of(reference, {0}, {1e-4F}).empty());
}

TEST_CASE("an infinity is right only where the value overflows the dtype, on the same side") {
  const auto is_right = [](double wanted, float got) {
    const Reference reference{{.dtype = DType::fp16, .values = {wanted}, .bounds = {126}}};
    return compare(reference, std::vector{0}, from_floats(std::vector{got}, DType::fp16), 1).fault.empty();
  };
  CHECK(is_right(127343, INFINITY));
  CHECK(is_right(-127343, -INFINITY));
  CHECK(!is_right(-127343, INFINITY));
  CHECK(!is_right(60000, INFINITY));
  CHECK(!is_right(127343, NAN));
}

TEST_CASE("the reference accepts weights that were rounded to the dtype, and no missing term") {
  const PackedWeight weight = random_weight(quantised_info("w4a16,zero-points"), 1);
  const Floats w = to_floats(unpack_weight(weight), DType::bf16);
  const Floats x = random_floats(4 * 4096, 2);
  const auto product = [&](int64_t terms) {
    Floats y;
    for (int64_t i = 0; i < 4 * 64; ++i) {
      y.push_back(std::inner_product(&w[i % 64 * 4096], &w[i % 64 * 4096] + terms, &x[i / 64 * 4096], 0.0F));
    }
    return y;
  };
  const Reference reference = linear_reference(weight, {x});
  CHECK_THAT(fault_of(reference, product(4096)), no_fault());
  CHECK_THAT(fault_of(reference, product(4095)), contains("wanted"));
}

TEST_CASE("the reference accepts fp8 products that were added in 13 bits, and finds one wrong output") {
  const WeightInfo info = quantised_info("w8a8-fp8");
  const PackedWeight weight = random_weight(info, 1);
  const Floats x = random_floats(8 * info.k, 2);
  const QuantisedActivations tokens = quantise_activations(x, info.k, info.quant);
  const Floats a = to_floats(weight.values.bytes, numbers::fp8);
  const Floats b = to_floats(tokens.codes, numbers::fp8);
  const Floats scales = to_floats(weight.scales.bytes, DType::fp32);
  Floats y;
  for (int64_t i = 0; i < 8 * info.n; ++i) {
    const double sum = sum_in_13_bits(&a[i % info.n * info.k], &b[i / info.n * info.k], info.k);
    y.push_back(static_cast<float>(sum * scales[i % info.n] * tokens.scales[i / info.n]));
  }
  const Reference reference = linear_reference(weight, {x});
  CHECK_THAT(fault_of(reference, y), no_fault());
  y[70] += 0.25F;
  CHECK_THAT(fault_of(reference, y), contains("row 1, column 6"));
}

TEST_CASE("the reference multiplies outlier columns exactly") {
  const auto quantised = [](const char* quant) {
    return quantise(packed({127, 1}, {1, 2, DType::bf16}), Quant::parse(quant, DType::bf16), {"w"}).weight;
  };
  const PackedWeight weight = quantised("w8a8-int8,outliers");
  CHECK(std::abs(linear_reference(weight, {Floats{0.5F, 1000}}).values.at(0) - 1063.5) < 1e-4);
  const PackedWeight plain = quantised("w8a8-int8");
  CHECK(std::abs(linear_reference(plain, {Floats{0.5F, 1000}}).values.at(0) - 1000) < 1e-4);
}
