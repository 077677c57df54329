// What `nmgen compile` stores is all that a read-only container needs.
#include "generator/compiler/nvrtc.hpp"
#include "reference/random_weight.hpp"
#include "runtime/cuda/cuda_device.hpp"
#include "runtime/dispatcher.hpp"
#include "runtime/linear/linear_op.hpp"
#include "tests/emulator/emulated_device.hpp"
#include "tests/support/file_trouble.hpp"
#include "tests/support/nmgen_command.hpp"
#include "tests/support/recorded_warnings.hpp"
#include "tests/support/scoped_variable.hpp"

namespace nmgen {
namespace {

/// Takes NVRTC's cubins as a GPU would, though it can only count their launches.
class CountingGpu : public emulator::EmulatedDevice {
 public:
  const Compiler& compiler() const override { return compiler_; }

  std::unique_ptr<Function> load(const Kernel& /*kernel*/, std::span<const std::byte> binary) override {
    CHECK(std::string_view(reinterpret_cast<const char*>(binary.data()), binary.size()).starts_with("\177ELF"));
    return std::make_unique<Counter>(launches);
  }

  int launches = 0;

 private:
  struct Counter : Function {
    explicit Counter(int& total) : count(total) {}
    void launch(int64_t /*blocks*/, std::span<const std::byte> /*arguments*/, Stream /*stream*/) const override {
      ++count;
    }
    int& count;
  };

  const Compiler& compiler_ = Nvrtc::newest();
};

}  // namespace

TEST_CASE("what was compiled with no GPU serves every m from a read-only folder, with no home and no compiling") {
  if (has_gpu()) return skip("the driver would choose which NVRTC compiles");
  const TemporaryFolder folder;
  const std::string path = folder / "tuning.db";
  const ScopedVariable named("NMGEN_DB", path.c_str());
  output_of({"compile", "--shape", "64x64", "--gpu", "H100"});

  CountingGpu gpu;
  LinearOp op({.weight = {64, 64, DType::bf16, {2, 4}}});
  constexpr int most_rows = 10'000;
  const auto weights = gpu.allocate(op.layout().bytes());
  const auto x = gpu.allocate(most_rows * 128), y = gpu.allocate(most_rows * 128);

  const ScopedVariable home("HOME", nullptr), cache("XDG_CACHE_HOME", nullptr), forbidden("NMGEN_NO_COMPILE", "1");
  RecordedWarnings warnings;
  const ReadOnly read_only(path);
  for (int m = 1; m <= most_rows; ++m) op.run(gpu, {.weights = weights.get(), .x = x.get(), .y = y.get(), .m = m});
  CHECK(gpu.launches >= most_rows);
  CHECK(warnings.messages.empty());
}

}  // namespace nmgen
