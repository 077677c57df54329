#include "runtime/plan.hpp"

namespace nmgen {
namespace {

class StepLauncher : public Launcher {
 public:
  StepLauncher(const Device& device, const Function& function, Stream stream)
      : device_(device), function_(function), stream_(stream) {}

  EncodedTensorMap encode(const TiledMatrix& matrix) const override { return device_.encode(matrix); }

 private:
  void launch_bytes(int64_t blocks, std::span<const std::byte> arguments) const override {
    function_.launch(blocks, arguments, stream_);
  }

  const Device& device_;
  const Function& function_;
  Stream stream_;
};

}  // namespace

Plan::Plan(const Device& device, const Recipe& recipe, const Loader& load)
    : device_(&device), prepare_(recipe.prepare) {
  for (const Step& step : recipe.steps) steps_.push_back({load(step.kernel), step.issue});
}

void Plan::run(const Call& call) const {
  for (const LoadedStep& step : steps_) step.issue(call, StepLauncher(*device_, *step.function, call.stream));
}

}  // namespace nmgen
