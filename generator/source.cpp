#include "generator/source.hpp"

#include <fmt/core.h>

namespace nmgen {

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

}  // namespace nmgen
