// One point of a family's search space, and what it is expected to cost.
#pragma once

#include <functional>
#include <initializer_list>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace nmgen {

/// One free choice of a family.
struct Axis {
  std::string_view name;
  std::vector<int> values;
  int implied = 0;  ///< The value that a tiling's text leaves out, so that a new axis changes no stored tiling.
};

/// One value for each axis of a family.
class Tiling {
 public:
  /// Visits every combination of the axes' values. Few of them fit, so they are not collected.
  static void for_each(std::span<const Axis> axes, const std::function<void(const Tiling&)>& visit);

  /// Nothing unless `text` names one of those.
  static std::optional<Tiling> parse(std::string_view text, std::span<const Axis> axes);

  int operator[](std::string_view name) const;

  /// Canonical, as in `depth=2 row_tile=32 warps=8`.
  std::string text() const;

 private:
  struct Choice {
    std::string_view name;
    int value;
    bool is_implied;
  };

  void choose(const Axis& axis, int value) { choices_.push_back({axis.name, value, value == axis.implied}); }

  std::vector<Choice> choices_;
};

/// Of limits that overlap, but not perfectly: it is near the largest, and still prefers slack in the others.
double soft_maximum(double power, std::initializer_list<double> limits);

/// What a candidate asks of the GPU. It orders the tuner's search, and chooses when nothing is tuned. The factors of
/// the linear families on the tensor cores are fitted to trials of every quant, which benchmarks/untuned_choices.cpp
/// makes.
struct Cost {
  double memory_bytes = 0;  ///< To and from device memory, by the whole GPU.
  double l2_bytes = 0;      ///< From L2, by the busiest multiprocessor.
  double cycles = 0;        ///< Of arithmetic, on the busiest multiprocessor.
  double round_trips = 0;   ///< Loads from device memory that must follow one another.
  double idle_cycles = 0;   ///< Spent starting, adding partial sums and storing, which nothing hides.

  /// With the rates of an H100. On other GPUs only the order matters.
  double microseconds() const;
};

struct Candidate {
  std::string_view family;
  Tiling tiling;
  Cost cost;
};

}  // namespace nmgen
