#include "tools/cli/terminal.hpp"

#include <algorithm>
#include <atomic>
#include <cstdio>

#include <fmt/core.h>
#include <unistd.h>

namespace nmgen {
namespace {

/// In characters, so that `µs` takes two columns.
size_t width_of(const std::string& text) {
  return std::ranges::count_if(text, [](char byte) { return (byte & 0xc0) != 0x80; });
}

using namespace std::chrono_literals;

constexpr int64_t bar_width = 30;

// Wrapping is off while the line is drawn, since a carriage return could not take a wrapped one back.
constexpr const char* erase_line = "\r\033[K";
constexpr const char* wrap_off = "\033[?7l";
constexpr const char* wrap_on = "\033[?7h";

std::atomic<bool> bar_is_drawn = false;

}  // namespace

Table::Table(std::vector<Column> columns) : columns_(std::move(columns)), rows_(1) {
  for (const Column& column : columns_) rows_[0].push_back(column.title);
}

void Table::add_row(std::vector<std::string> cells) {
  cells.resize(columns_.size());
  rows_.push_back(std::move(cells));
}

std::string Table::text() const {
  std::vector<size_t> widths(columns_.size());
  for (const auto& row : rows_) {
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], width_of(row[i]));
  }
  std::string text;
  for (const auto& row : rows_) {
    for (size_t i = 0; i < row.size(); ++i) {
      const std::string padding(widths[i] - width_of(row[i]), ' ');
      text += columns_[i].align == Align::left ? row[i] + padding : padding + row[i];
      text += "  ";
    }
    text.erase(text.find_last_not_of(' ') + 1);
    text += '\n';
  }
  return text;
}

ProgressBar::ProgressBar() : on_terminal_(isatty(STDERR_FILENO) != 0) {}

ProgressBar::~ProgressBar() { clear(); }

void ProgressBar::clear() {
  if (bar_is_drawn.exchange(false)) std::fputs(erase_line, stderr);
}

void ProgressBar::update(std::string_view stage, int64_t done, int64_t total, std::string_view detail) {
  if (Clock::now() - last_shown_ < (on_terminal_ ? 100ms : 2s)) return;
  const auto share_of = [&](int64_t whole) { return total > 0 ? std::min(whole, whole * done / total) : whole; };
  if (on_terminal_) {
    const std::string filled(share_of(bar_width), '#');
    fmt::print(stderr, "{}{}{} [{:<{}}] {}/{}  {}{}", erase_line, wrap_off, stage, filled, bar_width, done, total,
               detail, wrap_on);
    bar_is_drawn = true;
  } else {
    if (stage == last_stage_ && share_of(10) == last_tenth_) return;
    fmt::print(stderr, "{}: {} of {}{}{}\n", stage, done, total, detail.empty() ? "" : ", ", detail);
    last_stage_ = stage;
    last_tenth_ = share_of(10);
  }
  last_shown_ = Clock::now();
}

Progress ProgressBar::callback() {
  return [this](std::string_view stage, int64_t done, int64_t total) { update(stage, done, total); };
}

}  // namespace nmgen
