#pragma once

#include <atomic>
#include <functional>
#include <span>
#include <string>
#include <string_view>

#include "generator/compiler/compiler.hpp"
#include "generator/source.hpp"

namespace nmgen::emulator {

/// Rewrites a template, or the generated source, whose name is empty.
using Tamper = std::function<std::string(const Kernel&, std::string_view name, std::string text)>;

/// The .cuh files of this folder, embedded. They hide the templates of the same names.
std::span<const TemplateFile> host_headers();

/// Makes a shared object of a kernel with g++, and keeps it in the system's temporary folder.
class HostCompiler : public Compiler {
 public:
  /// `tamper` may be empty, and may change between compilations.
  explicit HostCompiler(const Tamper& tamper) : tamper_(tamper) {}

  std::string version() const override;
  std::vector<std::string> options(const Target& target) const override;
  Compiled compile(const Kernel& kernel, const Target& target) const override;

  int compilations() const { return compilations_; }

 private:
  const Tamper& tamper_;
  mutable std::atomic<int> compilations_ = 0;
};

}  // namespace nmgen::emulator
