#include "generator/source.hpp"

#include <algorithm>
#include <set>

#include <fmt/core.h>

#include "support/errors.hpp"

namespace nmgen {
namespace {

std::string_view template_text(std::string_view name) {
  const auto files = template_files();
  const auto found = std::ranges::find(files, name, &TemplateFile::name);
  if (found == files.end()) fail("there is no template named {}", name);
  return found->text;
}

void append_expanded(std::string_view text, std::set<std::string_view>& included, std::string& out) {
  constexpr std::string_view directive = "#include \"";
  while (!text.empty()) {
    const auto line = text.substr(0, text.find('\n'));
    text.remove_prefix(std::min(text.size(), line.size() + 1));
    if (line.starts_with(directive)) {
      const auto name = line.substr(directive.size(), line.rfind('"') - directive.size());
      if (included.insert(name).second) append_expanded(template_text(name), included, out);
    } else if (line != "#pragma once") {
      out.append(line).push_back('\n');
    }
  }
}

}  // namespace

std::string Instantiation::source() const {
  const std::string config = name + "_config";
  std::string text;
  for (const auto& include : includes) text += fmt::format("#include \"{}\"\n", include);
  text += fmt::format("\nusing namespace kernels;\n\nstruct {} {{\n  static constexpr int threads = {};\n", config,
                      threads);
  for (const auto& constant : constants) {
    text += fmt::format("  static constexpr int {} = {};\n", constant.first, constant.second);
  }
  for (const auto& member : members) text += fmt::format("  {}\n", member);
  return text + fmt::format(
                    "}};\n\n"
                    "extern \"C\" __global__ void __launch_bounds__({4}, {5})\n"
                    "{0}(const __grid_constant__ {1} arguments) {{\n"
                    "  {2}<{3}>(arguments);\n"
                    "}}\n",
                    name, arguments, function, config, threads, resident);
}

std::string self_contained(std::string_view source) {
  std::set<std::string_view> included;
  std::string out;
  append_expanded(source, included, out);
  return out;
}

}  // namespace nmgen
