#include "runtime/cuda_function.hpp"

#include <limits>

#include "support/errors.hpp"

namespace nmgen {
namespace {

using cuda::check;
using cuda::driver;

constexpr int64_t largest_grid = std::numeric_limits<int32_t>::max();

std::vector<cuda::LaunchAttribute> launch_attributes(const Kernel& kernel) {
  using Id = cuda::LaunchAttribute::Id;
  std::vector<cuda::LaunchAttribute> attributes;
  if (kernel.cluster > 1) attributes.push_back({Id::cluster_dimension, {static_cast<unsigned>(kernel.cluster), 1, 1}});
  if (kernel.overlap) attributes.push_back({Id::programmatic_stream_serialization, {1}});
  return attributes;
}

}  // namespace

CudaFunction::CudaFunction(cuda::ContextResources& resources, const Kernel& kernel, std::span<const std::byte> cubin)
    : threads_(kernel.threads), shared_bytes_(kernel.shared_bytes), attributes_(launch_attributes(kernel)) {
  cuda::Module* loaded = nullptr;
  check(driver().load_module(&loaded, cubin.data()));
  module_ = resources.own(loaded, driver().unload_module);
  check(driver().module_function(&function_, loaded, kernel.name.c_str()));

  using Attribute = cuda::FunctionAttribute;
  check(driver().set_function_attribute(function_, Attribute::max_dynamic_shared_bytes, kernel.shared_bytes));
}

void CudaFunction::launch(int64_t blocks, std::span<const std::byte> arguments, Stream stream) const {
  if (blocks == 0) return;
  if (blocks < 0 || blocks > largest_grid) fail("cannot launch {} blocks: the most is {}", blocks, largest_grid);
  const cuda::LaunchConfig config{.grid = {static_cast<unsigned>(blocks), 1, 1},
                                  .block = {threads_, 1, 1},
                                  .shared_bytes = shared_bytes_,
                                  .stream = stream,
                                  .attributes = attributes_.data(),
                                  .attribute_count = static_cast<unsigned>(attributes_.size())};
  const void* parameter = arguments.data();
  check(driver().launch(&config, function_, &parameter, nullptr));
}

}  // namespace nmgen
