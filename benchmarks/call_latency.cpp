// The host's time for a process's first call of a 2:4 layer, for the launch that ends it, for a warm call, and for a
// bare launch of the same kernel, as JSON. The database is $NMGEN_DB.
//
//     call_latency NxK M
#include <algorithm>
#include <chrono>
#include <iostream>

#include <nmgen/nmgen.hpp>

#include "models/layers/selection.hpp"
#include "reference/random_weight.hpp"
#include "runtime/chooser.hpp"
#include "runtime/cuda/cuda_device.hpp"
#include "runtime/linear/linear_op.hpp"
#include "runtime/plan.hpp"
#include "support/errors.hpp"

namespace nmgen {
namespace {

double microseconds_of(const auto& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count();
}

/// The median of short bursts, since a full queue would make the host wait for the GPU.
double host_microseconds(Device& device, const auto& call) {
  constexpr int burst = 100;
  std::vector<double> bursts(51);
  for (double& time : bursts) {
    device.synchronize();
    time = microseconds_of([&] {
      for (int i = 0; i < burst; ++i) call();
    });
  }
  std::ranges::sort(bursts);
  return bursts[bursts.size() / 2] / burst;
}

struct Launch {
  const Function* function;
  int64_t blocks;
  std::vector<std::byte> arguments;
};

/// Notes launches in place of making them.
class NotingFunction : public Function {
 public:
  NotingFunction(std::unique_ptr<Function> real, std::vector<Launch>& notes) : real_(std::move(real)), notes_(notes) {}

  void launch(int64_t blocks, std::span<const std::byte> arguments, Stream /*stream*/) const override {
    notes_.push_back({real_.get(), blocks, {arguments.begin(), arguments.end()}});
  }

 private:
  std::unique_ptr<Function> real_;
  std::vector<Launch>& notes_;
};

double bare_microseconds(Device& device, const LinearSpec& spec, const LinearCall& call) {
  Chooser chooser(device.target(), database_path({}));
  const Recipe recipe = chooser.choose(LinearProblem(spec, call.m)).recipe;
  BinarySet binaries(device.compiler(), device.target());
  binaries.need(recipe, chooser.user_cache());
  binaries.compile_missing();
  std::vector<Launch> launches;
  const Plan plan(device, recipe, [&](const Kernel& kernel) {
    return std::make_shared<NotingFunction>(device.load(kernel, binaries.binary(binaries.key_of(kernel))), launches);
  });
  plan.run(bind(spec, call));
  const double time = host_microseconds(device, [&] {
    for (const Launch& launch : launches) launch.function->launch(launch.blocks, launch.arguments, nullptr);
  });
  device.synchronize();  // The plan is about to unload its kernels.
  return time;
}

void measure(Shape shape, int64_t m) {
  constexpr DType dtype = DType::bf16;
  const PackedWeight packed = random_weight({shape.n, shape.k, dtype, {2, 4}}, 1);
  const Linear layer({.values = unpack_weight(packed).data(), .n = shape.n, .k = shape.k, .dtype = dtype});
  const Context context;
  Device& device = current_device();
  Buffer weights(layer.device_bytes()), workspace(layer.workspace_bytes(m));
  Buffer x(m * shape.k * size_of(dtype)), y(m * shape.n * size_of(dtype));
  layer.load(weights.data());
  const LinearCall call{.weights = weights.data(),
                        .x = x.data(),
                        .y = y.data(),
                        .m = m,
                        .workspace = workspace.data(),
                        .workspace_bytes = workspace.size()};

  const double planning = microseconds_of([&] { layer.plan(m); });
  const double launch = microseconds_of([&] { layer.run(call); });
  const double warm = host_microseconds(device, [&] { layer.run(call); });
  fmt::print("{{\"first_us\": {:.1f}, \"first_launch_us\": {:.1f}, \"warm_us\": {:.3f}, \"bare_us\": {:.3f}}}\n",
             planning + launch, launch, warm, bare_microseconds(device, {packed.info}, call));
}

}  // namespace
}  // namespace nmgen

int main(int argc, char** argv) {
  try {
    const int64_t m = argc == 3 ? std::atoll(argv[2]) : 0;
    if (m < 1) nmgen::fail("usage: call_latency NxK M");
    nmgen::measure(nmgen::Shape::parse(argv[1]), m);
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
