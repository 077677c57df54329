// ptx/numbers.cuh.
#include <bit>
#include <cmath>

#include "formats/element.hpp"
#include "tests/emulator/conformance.hpp"

namespace nmgen::emulator {
namespace {

constexpr int threads = 256;
constexpr int count = 8192;

/// `expression` makes a word of `word`, or of `x`, which is the same as a float.
TinyKernel map_words(const std::string& expression, const Words& input) {
  return {.body = fmt::format(
              "const int i = block * {} + t; const u32 word = in[i]; const float x = as_float(word); out[i] = {};",
              threads, expression),
          .threads = threads,
          .clusters = static_cast<int>(input.size()) / threads,
          .input = input,
          .output_words = input.size()};
}

/// Random floats of every size, of which many lie half way between two 16-bit numbers.
Words floats_to_round() {
  Words words = random_words(count);
  for (int i = 0; i + 1 < count; i += 4) {
    words[i] = (words[i] & ~0xffffU) | 0x8000;
    words[i + 1] = (words[i + 1] & ~0x1fffU) | 0x1000;
  }
  std::ranges::transform(std::array{0.0F, -0.0F, INFINITY, -INFINITY, 65519.0F, 65520.0F, 0x1p-25F}, words.begin(),
                         Fp32::from_float);
  return words;
}

template <class Element>
void check_rounding(const std::string& type) {
  const TinyKernel tiny = map_words("round_to_pair<" + type + ">(x, as_float(in[i ^ 1]))", floats_to_round());
  const auto rounded = [&](int i) -> uint32_t {
    const float value = Fp32::to_float(tiny.input[i]);
    return std::isnan(value) ? 0x7fff : Element::from_float(value);
  };
  check_conformance(tiny, Needs::sm80, tabulate(count, [&](int i) { return rounded(i) | rounded(i ^ 1) << 16; }));
}

/// Both devices must come within `ulps(x)` of `exact(x)`, for x from -`limit` to `limit`.
void check_approximation(const std::string& expression, float limit, double (*exact)(double), double (*ulps)(double)) {
  const auto argument = [&](int i) { return limit * (static_cast<float>(2 * i + 1) / count - 1); };
  const TinyKernel tiny =
      map_words("as_bits(" + expression + ")", tabulate(count, [&](int i) { return Fp32::from_float(argument(i)); }));
  const auto check = [&](const char* device, const Words& output) {
    check_each(count, [&](int i) -> std::optional<std::string> {
      const double x = argument(i);
      const float result = Fp32::to_float(output[i]);
      if (std::abs(result - exact(x)) <= ulps(x) * std::ldexp(1.0, std::ilogb(exact(x)) - 23)) return std::nullopt;
      return fmt::format("for {:a} the {} gives {:a}, not {:a}", x, device, result, exact(x));
    });
  };
  check("emulator", run_emulated(tiny));
  if (const auto gpu = run_on_gpu(tiny, Needs::sm80)) check("GPU", gpu->words);
}

}  // namespace

TEST_CASE("every 16-bit number widens exactly", "[gpu]") {
  const Words all = tabulate(1 << 16, [](int bits) { return bits; });
  check_conformance(map_words("as_bits(to_float(bf16{u16(word)}))", all), Needs::sm80,
                    tabulate(all.size(), [](uint32_t bits) { return bits << 16; }));
  check_conformance(map_words("as_bits(to_float(fp16{u16(word)}))", all), Needs::sm80,
                    tabulate(all.size(), [](int bits) {
                      const float value = Fp16::to_float(bits);
                      return std::isnan(value) ? 0x7fffffff : Fp32::from_float(value);
                    }));
}

TEST_CASE("pairs are rounded to nearest, with ties to even", "[gpu]") {
  check_rounding<Fp16>("fp16");
  check_rounding<Bf16>("bf16");
}

TEST_CASE("bits are found and counted", "[gpu]") {
  Words words = random_words(count);
  for (int i = 0; i < count; ++i) words[i] = static_cast<uint32_t>(uint64_t{words[i]} >> i % 33);
  check_conformance(map_words("highest_bit(word)", words), Needs::sm80,
                    tabulate(count, [&](int i) { return 31 - std::countl_zero(words[i]); }));
  check_conformance(map_words("count_bits(u64{word} << 32 | i)", words), Needs::sm80,
                    tabulate(count, [&](uint32_t i) { return std::popcount(words[i]) + std::popcount(i); }));
}

// CUDA's bounds are from the correctly rounded result, which is itself half a unit from the exact one.
TEST_CASE("fast functions stay within their documented error", "[gpu]") {
  check_approximation(
      "fast_exp(x)", 80, [](double x) { return std::exp(x); },
      [](double x) { return 2.5 + std::floor(std::abs(1.173 * x)); });
  check_approximation(
      "fast_exp2(x)", 120, [](double x) { return std::exp2(x); }, [](double) { return 2.5; });
  check_approximation(
      "fast_divide(3.0F, x)", 1000, [](double x) { return 3 / x; }, [](double) { return 2.5; });
  check_approximation(
      "error_function(x)", 5, [](double x) { return std::erf(x); }, [](double) { return 2.5; });
}

TEST_CASE("fast_exp2 gives zero below the normal numbers, and larger ignores a NaN", "[gpu]") {
  const Words lowest = tabulate(threads, [](int i) { return Fp32::from_float(i % 2 == 0 ? -INFINITY : -127); });
  check_conformance(map_words("as_bits(fast_exp2(x))", lowest), Needs::sm80, Words(threads, 0));
  check_conformance(map_words("as_bits(larger(as_float(0x7fffffff), x))", lowest), Needs::sm80, lowest);
}

TEST_CASE("fast_divide gives zero for the largest divisors", "[gpu]") {
  const Words divisors = tabulate(threads, [](int i) { return Fp32::from_float(i % 2 == 0 ? INFINITY : 0x1.8p127F); });
  check_conformance(map_words("fast_divide(100.0F, x) == 0", divisors), Needs::sm80, Words(threads, 1));
}

}  // namespace nmgen::emulator
