#include "formats/graph_file.hpp"

#include <algorithm>
#include <array>

#include "formats/files.hpp"
#include "formats/graph_reading/edge_list.hpp"
#include "formats/graph_reading/fields.hpp"
#include "formats/graph_reading/matrix_market.hpp"
#include "formats/model_layers.hpp"
#include "formats/safetensors_reader.hpp"
#include "formats/words.hpp"

namespace nmgen {
namespace {

/// Graphs come in all of these, though we read only text and gzip.
constexpr std::array graph_extensions = {".mtx", ".csv", ".tsv", ".txt", ".edges", ".edgelist", ".gz",  ".tgz",
                                         ".bz2", ".xz",  ".zst", ".npy", ".npz",   ".mat",      ".xls", ".xlsx"};

bool is_named_matrix_market(const std::filesystem::path& path) {
  const std::string name = lower_case(path.filename().string());
  return name.ends_with(".mtx") || name.ends_with(".mtx.gz");
}

}  // namespace

HostGraph read_graph(const std::filesystem::path& path, bool undirected, const Progress& progress) {
  LineReader lines(path, progress);
  return with_context(path.string(), [&] {
    const Line& line = lines.line();
    Opening opening;
    while (lines.advance()) {
      if (is_matrix_market_banner(line.text)) return read_matrix_market(lines, undirected);
      if (!has_content(line.text)) {
        opening.keep_comment(line);
        continue;
      }
      if (line.text.starts_with("version https://git-lfs")) {
        fail("this is a Git LFS pointer, not the graph; fetch it with `git lfs pull`");
      }
      // As an edge list, its line of sizes would be an edge, and every edge reversed.
      if (is_named_matrix_market(path)) {
        line.fail("the %%MatrixMarket banner is missing; if this is an edge list, do not name it .mtx");
      }
      break;
    }
    return read_edge_list(lines, opening, undirected);
  });
}

bool is_graph_file(const std::filesystem::path& path) {
  const std::string extension = lower_case(path.extension().string());
  std::error_code ignored;
  if (std::filesystem::is_directory(path, ignored)) return false;
  if (is_config(path) || is_pickle_name(path) || extension == ".safetensors") return false;
  if (std::ranges::count(graph_extensions, extension) > 0) return true;
  if (!std::filesystem::is_regular_file(path, ignored)) return false;

  // Weights in any format have a zero byte early on. So do gzip and UTF-16.
  const MappedFile file(path);
  const std::string_view start = file.text().substr(0, 256);
  const bool is_safetensors = start.size() > 8 && start.substr(6, 3) == std::string_view("\0\0{", 3);
  if (is_safetensors || start.starts_with('{')) return false;
  return start.find('\0') == std::string_view::npos || start.starts_with("\x1F\x8B") || start.starts_with("\xFF\xFE");
}

}  // namespace nmgen
