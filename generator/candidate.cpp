#include "generator/candidate.hpp"

#include <algorithm>
#include <cmath>

#include <fmt/format.h>

#include "support/errors.hpp"

namespace nmgen {

void Tiling::for_each(std::span<const Axis> axes, const std::function<void(const Tiling&)>& visit) {
  size_t count = 1;
  for (const Axis& axis : axes) count *= axis.values.size();
  Tiling tiling;
  for (size_t i = 0; i < count; ++i) {
    tiling.choices_.clear();
    size_t digits = i;
    for (const Axis& axis : axes) {
      tiling.choose(axis, axis.values[digits % axis.values.size()]);
      digits /= axis.values.size();
    }
    visit(tiling);
  }
}

std::optional<Tiling> Tiling::parse(std::string_view text, std::span<const Axis> axes) {
  const std::string words = fmt::format(" {} ", text);
  Tiling tiling;
  for (const Axis& axis : axes) {
    auto found = std::ranges::find_if(
        axis.values, [&](int value) { return words.find(fmt::format(" {}={} ", axis.name, value)) != words.npos; });
    if (found == axis.values.end()) found = std::ranges::find(axis.values, axis.implied);
    if (found == axis.values.end()) return std::nullopt;
    tiling.choose(axis, *found);
  }
  if (tiling.text() != text) return std::nullopt;
  return tiling;
}

int Tiling::operator[](std::string_view name) const {
  const auto found = std::ranges::find(choices_, name, &Choice::name);
  if (found == choices_.end()) fail("the tiling '{}' has no axis named {}", text(), name);
  return found->value;
}

std::string Tiling::text() const {
  std::vector<std::string> words;
  for (const Choice& choice : choices_) {
    if (!choice.is_implied) words.push_back(fmt::format("{}={}", choice.name, choice.value));
  }
  std::ranges::sort(words);
  return fmt::to_string(fmt::join(words, " "));
}

double soft_maximum(double power, std::initializer_list<double> limits) {
  double sum = 0;
  for (const double limit : limits) sum += std::pow(limit, power);
  return std::pow(sum, 1 / power);
}

double Cost::microseconds() const {
  constexpr double memory_bytes_per_microsecond = 4e6;  // Above the real rate, since loads run on while cores idle.
  constexpr double l2_bytes_per_microsecond = 8.5e4;
  constexpr double cycles_per_microsecond = 1600;
  constexpr double round_trip_microseconds = 0.7;
  constexpr double launch_microseconds = 1.5;
  return launch_microseconds + idle_cycles / cycles_per_microsecond +
         soft_maximum(8, {memory_bytes / memory_bytes_per_microsecond, l2_bytes / l2_bytes_per_microsecond,
                          cycles / cycles_per_microsecond, round_trips * round_trip_microseconds});
}

}  // namespace nmgen
