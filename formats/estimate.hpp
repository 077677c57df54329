#pragma once

#include <cmath>

namespace nmgen {

/// An exact value, and how far a correct kernel's may be from it before it is rounded to the output's dtype.
struct Estimate {
  double value = 0;
  double slack = 0;
};

inline Estimate operator*(const Estimate& a, const Estimate& b) {
  return {a.value * b.value, std::abs(a.value) * b.slack + std::abs(b.value) * a.slack + a.slack * b.slack};
}

inline Estimate scaled(const Estimate& estimate, double factor) {
  return {estimate.value * factor, estimate.slack * std::abs(factor)};
}

}  // namespace nmgen
