#include "formats/graph_reading/line_reader.hpp"

#include <cerrno>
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

}  // namespace nmgen
