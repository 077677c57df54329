#include "generator/tiling.hpp"

#include <algorithm>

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

}  // namespace nmgen
