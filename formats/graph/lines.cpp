#include "formats/graph/lines.hpp"

#include <algorithm>
#include <array>
#include <cerrno>
#include <charconv>
#include <cmath>
#include <cstring>
#include <system_error>

#include <zlib.h>

namespace nmgen {
namespace {

constexpr int chunk_bytes = 1 << 16;
constexpr std::string_view byte_order_mark = "\xEF\xBB\xBF";

void check_status(gzFile file) {
  int status = Z_OK;
  gzerror(file, &status);
  if (status == Z_ERRNO) fail("it cannot be read: {}", std::generic_category().message(errno));
  if (status == Z_BUF_ERROR) fail("the gzip file is cut off; download or copy it again");
  if (status != Z_OK) fail("the gzip file is damaged; download or copy it again");
}

constexpr size_t none = std::string_view::npos;

bool is_digit(char letter) { return letter >= '0' && letter <= '9'; }
bool is_blank(char letter) { return letter == ' ' || letter == '\t'; }
bool is_quote(char letter) { return letter == '"' || letter == '\''; }
bool is_punctuation(char letter) { return letter == ',' || letter == ';' || letter == '|'; }

/// The place of the first letter from `place` on that fails `test`.
template <class Test>
size_t skip(std::string_view text, size_t place, Test test) {
  while (place < text.size() && test(text[place])) ++place;
  return place;
}

std::string_view trimmed(std::string_view text) {
  const auto is_padding = [](char letter) { return is_blank(letter) || is_quote(letter); };
  text.remove_prefix(skip(text, 0, is_padding));
  while (!text.empty() && is_padding(text.back())) text.remove_suffix(1);
  return text;
}

/// Why a whole number may not be the one that was meant, or nothing.
std::string_view doubt_about(std::string_view field, int64_t number) {
  const size_t point = field.find('.');
  if (point == none) return {};
  const size_t end = skip(field, point + 1, is_digit);
  const size_t decimals = end - point - 1;
  if (end == field.size()) return decimals == 3 && number > 0 && number < 1000 ? "may have a thousands separator" : "";
  // R writes exact numbers as 1e+05 or 1.2e+07, but %g and spreadsheets round to 1.23457e+06.
  return decimals >= 2 && static_cast<double>(number) >= std::pow(10, end - 1) ? "may have lost digits to rounding"
                                                                               : "";
}

}  // namespace

LineReader::LineReader(const std::filesystem::path& path, Progress progress)
    : file_(nullptr, gzclose),
      progress_(std::move(progress)),
      buffer_(max_line_bytes + chunk_bytes + 1),
      unread_(buffer_.data()),
      end_(unread_) {
  std::error_code error;
  file_bytes_ = static_cast<int64_t>(std::filesystem::file_size(path, error));
  if (error == std::errc::not_supported) fail("cannot read {}: it is not a regular file", path.string());
  if (error) fail("cannot open {}: {}", path.string(), error.message());
  file_.reset(gzopen(path.c_str(), "rbe"));
  if (!file_) fail("cannot open {}: {}", path.string(), std::generic_category().message(errno));
}

bool LineReader::refill() {
  const int64_t kept = end_ - unread_;
  std::memmove(buffer_.data(), unread_, kept);
  unread_ = buffer_.data();
  const int added = gzread(file_.get(), unread_ + kept, chunk_bytes);
  check_status(file_.get());
  end_ = unread_ + kept + added;
  *end_ = '\0';

  const int64_t consumed = gzoffset(file_.get());
  if (gztell(file_.get()) > bytes_at_any_expansion + max_expansion * consumed) {
    fail("it expands to over {} times its size, which is the limit; if it is a graph, gunzip it first", max_expansion);
  }
  if (progress_) progress_("Reading bytes", consumed, file_bytes_);
  return added > 0;
}

bool LineReader::advance() {
  ++line_.number;
  if (unread_ == end_) refill();
  if (after_carriage_return_ && unread_ != end_ && *unread_ == '\n') ++unread_;
  int64_t length = 0;
  do {
    length += static_cast<int64_t>(std::strcspn(unread_ + length, "\r\n"));
    if (length > max_line_bytes) {
      line_.fail("it is longer than the limit of {} bytes; write one edge a line, so transpose an edge_index",
                 max_line_bytes);
    }
  } while (unread_ + length == end_ && refill());

  char* line_end = unread_ + length;
  if (line_end != end_ && *line_end == '\0') {
    line_.fail("it has a zero byte, as UTF-16 and binary formats do; save the graph as UTF-8 text, plain or gzipped");
  }
  at_end_ = unread_ == end_;
  after_carriage_return_ = *line_end == '\r';
  line_.text = {unread_, line_end};
  if (line_.text.starts_with(byte_order_mark)) line_.text.remove_prefix(byte_order_mark.size());
  unread_ = line_end == end_ ? end_ : line_end + 1;
  return !at_end_;
}

char separator_of(std::string_view line) {
  const size_t start = skip(line, 0, [](char letter) { return letter == ' '; });
  size_t place = start;
  if (line.substr(start).starts_with('"')) {
    place = std::min(line.find('"', start + 1), line.size() - 1) + 1;
  } else {
    place = skip(line, start, [](char letter) { return is_digit(letter) || letter == '.'; });
  }
  // After a number the next gap decides, since later columns may hold any text. Words may have spaces between them.
  const size_t gap_end = skip(line, place, [](char letter) { return is_blank(letter); });
  if (gap_end < line.size() && is_punctuation(line[gap_end])) return line[gap_end];
  if (place > start && gap_end > place) return line[place] == '\t' ? '\t' : blanks;
  const size_t found = line.find_first_of(",;|\t", place);
  return found == none ? blanks : line[found];
}

std::string_view Fields::next() {
  const auto separates = [&](char letter) { return letter == separator_ || (separator_ == blanks && letter == '\t'); };
  const size_t start =
      skip(rest_, 0, [&](char letter) { return letter == ' ' || (letter == '\t' && separator_ != '\t'); });
  size_t end = start;
  while (end < rest_.size() && rest_[end] == '"') {  // A doubled quote closes and opens again.
    const size_t closing = rest_.find('"', end + 1);
    has_open_quote_ = closing == none;
    end = has_open_quote_ ? rest_.size() : closing + 1;
  }
  end = skip(rest_, end, [&](char letter) { return !separates(letter); });
  const std::string_view field = rest_.substr(start, end - start);
  rest_.remove_prefix(std::min(end + 1, rest_.size()));
  return trimmed(field);
}

std::vector<std::string_view> split_fields(std::string_view line, char separator) {
  std::vector<std::string_view> result;
  for (Fields fields(line, separator); !fields.at_end();) result.push_back(fields.next());
  while (!result.empty() && result.back().empty()) result.pop_back();
  return result;
}

bool has_content(std::string_view line) {
  if (!line.empty() && is_digit(line[0])) return true;
  line = trimmed(line);
  if (line.starts_with('#') || line.starts_with('%')) {
    // A spreadsheet's failed formula stands where an id should be.
    return std::ranges::any_of(std::array{"#N/A", "#REF!", "#VALUE!", "#NAME?", "#NUM!", "#DIV/0!"},
                               [&](std::string_view error) { return line.starts_with(error); });
  }
  return line.find_first_not_of(" \t,;|\"") != none;
}

std::optional<int64_t> whole_number(std::string_view field) {
  for (const std::string_view comment : {" #", " %", "\t#"}) field = trimmed(field.substr(0, field.find(comment)));
  if (field.starts_with('+')) field.remove_prefix(1);
  double number = 0;
  const char* end = field.data() + field.size();
  const std::from_chars_result parsed = std::from_chars(field.data(), end, number);
  if (parsed.ec != std::errc() || parsed.ptr != end || !std::isfinite(number) || number != std::floor(number))
    return {};
  return static_cast<int64_t>(std::clamp(number, -1e18, 1e18));
}

int64_t number_in_range(const Line& line, std::string_view field, std::string_view name, int64_t first, int64_t last) {
  int64_t number = 0;
  const char* end = field.data() + field.size();
  const auto [stop, error] = std::from_chars(field.data(), end, number);
  // pandas writes whole columns as `7.0`, and reading them as floats would halve the speed.
  if (error != std::errc() || (stop != end && std::string_view(stop, end) != ".0")) {
    if (field.empty()) line.fail("the {} is missing from {}", name, excerpt(line.text));
    const std::optional<int64_t> spelt = whole_number(field);
    if (!spelt) line.fail("the {} is {}, which is not a whole number", name, excerpt(field));
    number = *spelt;
    if (const std::string_view doubt = doubt_about(field, number); !doubt.empty()) {
      line.fail("the {} is {}, which {}; write it as plain digits", name, excerpt(field), doubt);
    }
  }
  if (number < first || number > last) {
    line.fail("the {} is {}, which is out of range: it must be from {} to {}", name, excerpt(field), first, last);
  }
  return number;
}

std::string excerpt(std::string_view text) {
  constexpr size_t longest = 60;
  std::string result = "'";
  for (const char letter : text.substr(0, longest)) {
    const bool is_printable = (letter >= ' ' && letter <= '~') || letter == '\t';
    result += is_printable ? std::string(1, letter) : fmt::format("\\x{:02x}", static_cast<unsigned char>(letter));
  }
  return result + (text.size() > longest ? "...'" : "'");
}

}  // namespace nmgen
