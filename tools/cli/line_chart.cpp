#include "tools/cli/line_chart.hpp"

#include <algorithm>
#include <cmath>

#include <fmt/core.h>

namespace nmgen {
namespace {

constexpr double width = 480, height = 220;
constexpr double plot_left = 48, plot_right = width - 20, top = 12, bottom = height - 40;

/// 1, 2 or 5 times a power of ten, which cuts `range` into at most six parts.
double tick_step(double range) {
  const double power = std::pow(10, std::floor(std::log10(range / 6)));
  for (const double multiple : {1, 2, 5}) {
    if (range <= 6 * multiple * power) return multiple * power;
  }
  return 10 * power;
}

struct Axes {
  explicit Axes(const LineChart& chart) {
    double largest = chart.reference;
    for (const LineChart::Line& line : chart.lines) {
      for (const auto& [m, value] : line.values) {
        largest = std::max(largest, value);
        doublings = std::max(doublings, static_cast<int>(std::ceil(std::log2(m))));
      }
    }
    step = tick_step(largest);
    steps = static_cast<int>(std::ceil(largest / step));
  }

  double x(double m) const { return plot_left + (plot_right - plot_left) * std::log2(m) / doublings; }
  double y(double value) const { return bottom - (bottom - top) * value / (step * steps); }

  int doublings = 1;
  double step = 0;
  int steps = 0;
};

std::string rule(std::string_view style, double y) {
  return fmt::format(R"(<path class="{}" d="M{},{:.1f}H{}"/>)", style, plot_left, y, plot_right);
}

std::string label(std::string_view anchor, double x, double y, std::string_view text) {
  return fmt::format(R"(<text text-anchor="{}" x="{:.1f}" y="{:.1f}">{}</text>)", anchor, x, y, escaped(text));
}

std::string grid(const LineChart& chart, const Axes& axes) {
  std::string svg;
  for (int i = 0; i <= axes.steps; ++i) {
    const double y = axes.y(i * axes.step);
    svg += rule("grid", y) + label("end", plot_left - 8, y + 4, fmt::format("{:g}{}", i * axes.step, chart.unit));
  }
  for (int i = 0; i <= axes.doublings; i += 1 + axes.doublings / 8) {
    svg += label("middle", axes.x(std::exp2(i)), bottom + 16, fmt::format("{:.0f}", std::exp2(i)));
  }
  return svg + rule("reference", axes.y(chart.reference)) +
         label("middle", (plot_left + plot_right) / 2, height - 4, "rows of x");
}

std::string drawn(const LineChart::Line& line, std::string_view unit, const Axes& axes) {
  std::string points;
  std::string dots;
  for (const auto& [m, value] : line.values) {
    const double x = axes.x(static_cast<double>(m));
    points += fmt::format("{:.1f},{:.1f} ", x, axes.y(value));
    dots += fmt::format(R"(<circle cx="{:.1f}" cy="{:.1f}" r="3.5"><title>{}, m={}: {:.3g}{}</title></circle>)", x,
                        axes.y(value), escaped(line.name), m, value, escaped(unit));
  }
  return fmt::format(R"(<polyline points="{}"/>{})", points, dots);
}

}  // namespace

std::string LineChart::html() const {
  const Axes axes(*this);
  std::string legend;
  std::string shapes;
  for (size_t i = 0; i < lines.size(); ++i) {
    if (lines[i].values.empty()) continue;
    legend += fmt::format(R"( <span class="line{}">● {}</span>)", i, escaped(lines[i].name));
    shapes += fmt::format(R"(<g class="line{}">{}</g>)", i, drawn(lines[i], unit, axes));
  }
  if (shapes.empty()) return {};
  return fmt::format(R"(<figure><figcaption>{0}{1}</figcaption>
<svg viewBox="0 0 {2} {3}" role="img" aria-label="{0}">{4}{5}</svg></figure>
)",
                     escaped(title), legend, width, height, grid(*this, axes), shapes);
}

}  // namespace nmgen
