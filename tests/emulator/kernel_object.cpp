#include "tests/emulator/kernel_object.hpp"

#include <algorithm>

#include <dlfcn.h>

#include "support/errors.hpp"
#include "tests/support/temporary_folder.hpp"

namespace nmgen::emulator {

KernelObject::KernelObject(const Kernel& kernel, std::span<const std::byte> binary) : library_(nullptr, dlclose) {
  const TemporaryFolder folder;
  put_file(folder / "kernel.so", {reinterpret_cast<const char*>(binary.data()), binary.size()});
  library_.reset(dlopen((folder / "kernel.so").c_str(), RTLD_NOW | RTLD_LOCAL));
  if (!library_) fail("the emulator cannot load {}: {}", kernel.name, dlerror());

  const auto number = [&](const char* name) { return static_cast<const int*>(dlsym(library_.get(), name)); };
  entry_ = reinterpret_cast<decltype(entry_)>(dlsym(library_.get(), "nmgen_entry"));
  if (entry_ == nullptr) fail("the binary of {} was not compiled for the emulator", kernel.name);
  argument_bytes_ = *number("nmgen_argument_bytes");
  if (const int* bound = number("nmgen_launch_bound")) most_threads_ = std::min(most_threads_, *bound);
  if (const int* resident = number("nmgen_resident")) resident_ = std::max(*resident, 1);
}

}  // namespace nmgen::emulator
