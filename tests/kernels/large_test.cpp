#include <set>

#include "nmgen/device.hpp"
#include "reference/random_weight.hpp"
#include "runtime/cuda/cuda_device.hpp"
#include "tests/support/catch.hpp"
#include "tuner/linear/workload.hpp"

namespace nmgen {

TEST_CASE("every family for large batches is right where m·n passes 2^31", "[gpu][large]") {
  if (!has_gpu()) return skip("no GPU");
  const Context context;
  Device& device = current_device();
  const Pattern pattern = Pattern::parse(GENERATE("2:4", "1:8"));
  const LinearOperands operands(device, {{32776, 64, DType::bf16, pattern}});
  const LinearWorkload workload(operands, 65601);

  std::set<std::string_view> families;
  for (const Candidate& candidate : workload.problem().candidates(device.target())) {
    if (!families.insert(candidate.family).second) continue;
    const Plan plan(device, workload.problem().recipe(candidate, device.target()), [&](const Kernel& kernel) {
      return std::shared_ptr(device.load(kernel, device.compiler().compile(kernel, device.target()).binary));
    });
    INFO(candidate.family);
    CHECK_THAT(workload.check(plan).fault, no_fault());
  }
}

}  // namespace nmgen
