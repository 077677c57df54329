#include "cache/contents_text.hpp"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <cstring>

#include "support/errors.hpp"

namespace nmgen {
namespace {

constexpr std::string_view title = "nmgen results ";
constexpr std::string_view version = "1";

// Each of the first is written as a backslash and its partner in the second.
constexpr std::string_view special_letters = "\\\t\n\r";
constexpr std::string_view escape_letters = "\\tnr";

/// Calls `visit` with each kind of line: its first field, its records, and the members that follow.
void for_each_kind(auto& contents, const auto& visit) {
  visit("weights", contents.cost_weights, &CostWeights::gpu, &CostWeights::samples, &CostWeights::weights);
  visit("trial", contents.trials, &Trial::gpu, &Trial::problem, &Trial::family, &Trial::tiling, &Trial::kernel,
        &Trial::outcome, &Trial::microseconds, &Trial::detail, &Trial::software);
  visit("timing", contents.timings, &Timing::gpu, &Timing::problem, &Timing::m, &Timing::taken, &Timing::layer,
        &Timing::nmgen, &Timing::floor, &Timing::cublas, &Timing::cusparselt);
}

std::string written(const std::string& text) {
  std::string field;
  for (const char letter : text) {
    const size_t special = special_letters.find(letter);
    field += special == std::string_view::npos ? std::string{letter} : std::string{'\\', escape_letters[special]};
  }
  return field;
}

std::string written(Outcome outcome) { return std::string(name_of(outcome)); }

template <class Number>
std::string written(Number number) {
  return fmt::format("{}", number);
}

void read(std::string_view field, std::string& text) {
  for (size_t i = 0; i < field.size(); ++i) {
    if (field[i] != '\\') {
      text += field[i];
      continue;
    }
    const size_t special = ++i < field.size() ? escape_letters.find(field[i]) : std::string_view::npos;
    if (special == std::string_view::npos) fail("'{}' has a stray backslash", field);
    text += special_letters[special];
  }
}

void read(std::string_view field, Outcome& outcome) { outcome = parse_outcome(field); }

template <class Number>
void read(std::string_view field, Number& number) {
  const auto [end, error] = std::from_chars(field.begin(), field.end(), number);
  if (error != std::errc() || end != field.end() || !std::isfinite(number) || number < 0) {
    fail("'{}' is not a number of zero or more", field);
  }
}

/// Takes what comes before `separator` off the front of `text`, and the separator too.
std::string_view take_until(char separator, std::string_view& text) {
  const std::string_view front = text.substr(0, text.find(separator));
  text.remove_prefix(std::min(text.size(), front.size() + 1));
  return front;
}

std::string_view take_line(std::string_view& text) {
  const std::string_view line = take_until('\n', text);
  return line.substr(0, line.size() - line.ends_with('\r'));  // Git may have added one.
}

void add_line(std::string_view line, Contents& contents) {
  const size_t fields = std::ranges::count(line, '\t');
  const std::string_view kind = take_until('\t', line);
  bool is_known = false;
  for_each_kind(contents, [&](std::string_view name, auto& records, auto... members) {
    if (name != kind) return;
    if (fields != sizeof...(members)) fail("'{}' has {} fields after it, not {}", kind, fields, sizeof...(members));
    auto& record = records.emplace_back();
    (read(take_until('\t', line), record.*members), ...);
    is_known = true;
  });
  if (!is_known) fail("'{}' is not weights, trial or timing", kind);
}

}  // namespace

std::string to_text(const Contents& contents) {
  std::string text = fmt::format("{}{}\n", title, version);
  for_each_kind(contents, [&](std::string_view name, const auto& records, auto... members) {
    for (const auto& record : records) {
      text += name;
      (text.append("\t").append(written(record.*members)), ...);
      text += '\n';
    }
  });
  return text;
}

bool is_contents_text(std::string_view text) { return text.starts_with(title); }

Contents parse_contents(std::string_view text) {
  if (!is_contents_text(text)) fail("it is not from `nmgen db export`");
  if (!text.ends_with('\n')) fail("its last line is cut off");
  if (const std::string_view found = take_line(text).substr(title.size()); found != version) {
    fail("it has version {}, and this nmgen knows only {}: upgrade nmgen", found, version);
  }
  Contents contents;
  for (int64_t number = 2; !text.empty(); ++number) {
    with_context(fmt::format("line {}", number), [&] { add_line(take_line(text), contents); });
  }
  return contents;
}

Contents parse_lines_with(std::string_view field, std::string_view text) {
  const std::string wanted = fmt::format("\t{}\t", written(std::string(field)));
  Contents contents;
  while (!text.empty()) {
    const void* found = memmem(text.data(), text.size(), wanted.data(), wanted.size());
    if (found == nullptr) break;
    text.remove_prefix(text.rfind('\n', static_cast<const char*>(found) - text.data()) + 1);
    add_line(take_line(text), contents);
  }
  return contents;
}

}  // namespace nmgen
