#include "tests/emulator/host_compiler.hpp"

#include <filesystem>
#include <set>
#include <sstream>

#include <fmt/ranges.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

#include "support/errors.hpp"
#include "tests/support/run_command.hpp"

namespace nmgen::emulator {
namespace {

namespace fs = std::filesystem;

std::string hash_of(std::string_view text) { return fmt::format("{:016x}", XXH3_64bits(text.data(), text.size())); }

const char* header_text(std::string_view name) {
  for (const auto files : {host_headers(), template_files()}) {
    for (const TemplateFile& file : files) {
      if (file.name == name) return file.text;
    }
  }
  fail("there is no template {}", name);
}

/// A kernel as one text, which keeps the names and line numbers of its files.
class TranslationUnit {
 public:
  TranslationUnit(const Kernel& kernel, const Tamper& tamper) : kernel_(kernel), tamper_(tamper) {
    include("prelude.cuh");
    append("", kernel.source);
    text_ += fmt::format("NMGEN_ENTRY({})\n", kernel.name);
  }

  const std::string& text() const { return text_; }

 private:
  void include(const std::string& name) {
    if (included_.insert(name).second) append(name, header_text(name));
  }

  void append(const std::string& name, const std::string& original) {
    constexpr std::string_view directive = "#include \"";
    const auto mark_line = [&](int number) {
      text_ += fmt::format("#line {} \"{}\"\n", number, name.empty() ? kernel_.name + ".cu" : name);
    };
    std::istringstream lines(tamper_ ? tamper_(kernel_, name, original) : original);
    int number = 1;
    mark_line(number);
    for (std::string line; std::getline(lines, line); ++number) {
      if (line.starts_with(directive)) {
        include(line.substr(directive.size(), line.find('"', directive.size()) - directive.size()));
        mark_line(number + 1);
      } else {
        if (line != "#pragma once") text_ += line;
        text_ += '\n';
      }
    }
  }

  const Kernel& kernel_;
  const Tamper& tamper_;
  std::set<std::string> included_;
  std::string text_;
};

/// What lies here gets run, so nobody else may be able to write to it.
fs::path cache_folder() {
  fs::path folder = fs::temp_directory_path() / fmt::format("nmgen-emulator-{}", getuid());
  mkdir(folder.c_str(), S_IRWXU);
  struct stat status {};
  const bool is_private = lstat(folder.c_str(), &status) == 0 && S_ISDIR(status.st_mode) && status.st_uid == getuid() &&
                          (status.st_mode & (S_IWGRP | S_IWOTH)) == 0;
  if (!is_private) fail("{} is not a private folder: remove it, or set TMPDIR", folder.string());
  return folder;
}

/// `object` appears whole or not at all, whoever else is making it.
void build(const Kernel& kernel, const std::string& text, std::vector<std::string> command, const fs::path& object) {
  const TemporaryFolder work;
  put_file(work / "kernel.cpp", text);
  command.insert(command.begin(), "g++");
  command.insert(command.end(), {work / "kernel.cpp", "-o", work / "kernel.so", "-lgcc"});
  if (const CommandResult result = run_command(command); result.status != 0) {
    fail("g++ could not compile {} for the emulator:\n{}", kernel.name, result.err);
  }
  fs::rename(work / "kernel.so", object);
}

}  // namespace

std::string HostCompiler::version() const {
  static const std::string version = [] {
    const CommandResult result = run_command({"g++", "-dumpfullversion"});
    if (result.status != 0) fail("the emulator needs g++ on the PATH: {}", result.err);
    std::string headers;
    for (const TemplateFile& file : host_headers()) headers += file.text;
    return fmt::format("g++ {} with emulator {}", result.out.substr(0, result.out.find('\n')), hash_of(headers));
  }();
  return version;
}

std::vector<std::string> HostCompiler::options(const Target& target) const {
  return {"-std=c++20", "-O1", "-w", "-pipe", "-shared", "-fPIC", "-fvisibility=hidden", "-nostdinc", "-nostdlib",
          "-Wl,-Bsymbolic", "-fno-strict-aliasing", "-ffp-contract=off",
          // A fault is thrown through the kernel's frames, which have nothing to clean up.
          "-fno-exceptions", "-fasynchronous-unwind-tables",
          "-fsanitize=thread,alignment,bounds,shift,signed-integer-overflow,integer-divide-by-zero",
          "-fno-sanitize-recover=all", "--param=tsan-instrument-func-entry-exit=0",
          fmt::format("-D__CUDA_ARCH__={}0", target.arch)};
}

Compiled HostCompiler::compile(const Kernel& kernel, const Target& target) const {
  ++compilations_;
  const TranslationUnit unit(kernel, tamper_);
  const std::string key = hash_of(fmt::format("{}\n{}\n{}", version(), fmt::join(options(target), " "), unit.text()));
  const fs::path object = cache_folder() / (key + ".so");
  if (!fs::exists(object)) build(kernel, unit.text(), options(target), object);
  const std::string contents = file_contents(object);
  const auto bytes = std::as_bytes(std::span(contents));
  return {.binary = {bytes.begin(), bytes.end()}};
}

}  // namespace nmgen::emulator
