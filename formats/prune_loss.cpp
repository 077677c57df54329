#include "formats/prune_loss.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "formats/element.hpp"

namespace nmgen {
namespace {

struct Totals {
  int64_t non_zeros = 0;
  double squares = 0;
};

template <class Element>
Totals totals_of(std::span<const std::byte> values) {
  using Bits = typename Element::Bits;
  constexpr int64_t lanes = 256;  // Each has a sum of its own, so that the loop is vectorised.
  const Bits infinity = Element::from_float(INFINITY);
  const int64_t count = std::ssize(values) / static_cast<int64_t>(sizeof(Bits));
  std::array<double, lanes> squares{};
  Totals totals;
  for (int64_t first = 0; first < count; first += lanes) {
    Bits non_zeros = 0;
    for (int64_t lane = 0; lane < std::min(lanes, count - first); ++lane) {
      const auto bits = load<Bits>(values.data(), first + lane);
      const auto if_finite = static_cast<Bits>(-static_cast<Bits>((bits & infinity) != infinity));
      const double value = Element::to_float(bits & if_finite);
      non_zeros += is_zero(bits) ? 0 : 1;
      squares[lane] += value * value;
    }
    totals.non_zeros += non_zeros;
  }
  totals.squares = std::accumulate(squares.begin(), squares.end(), 0.0);
  return totals;
}

}  // namespace

PruneLoss PruneLoss::between(std::span<const std::byte> values, std::span<const std::byte> kept, DType dtype) {
  return with_element(dtype, [&]<class Element>(Element) {
    const Totals before = totals_of<Element>(values);
    const Totals after = totals_of<Element>(kept);
    const int64_t removed = before.non_zeros - after.non_zeros;
    return PruneLoss{before.non_zeros, removed, before.squares,
                     removed == 0 ? 0 : std::max(0.0, before.squares - after.squares)};
  });
}

void PruneLoss::add(const PruneLoss& other) {
  non_zeros += other.non_zeros;
  removed += other.removed;
  weight_squares += other.weight_squares;
  removed_squares += other.removed_squares;
}

double PruneLoss::share_removed() const {
  return removed == 0 ? 0 : static_cast<double>(removed) / static_cast<double>(non_zeros);
}

double PruneLoss::error() const { return removed_squares == 0 ? 0 : std::sqrt(removed_squares / weight_squares); }

}  // namespace nmgen
