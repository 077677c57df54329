#include <algorithm>

#include "generator/compiler/nvrtc.hpp"
#include "generator/linear/problem.hpp"
#include "tests/support/catch.hpp"

namespace nmgen {

TEST_CASE("each preset's likeliest warpgroup kernel for a small batch neither spills nor serialises its products") {
  const char* preset = GENERATE("w8a16-int8", "w8a16-fp8", "w4a16", "w8a8-int8", "w8a8-fp8", "w4a8-int8", "w4a8-fp8");
  const char* pattern = GENERATE("2:4", "dense");
  const int k = GENERATE(4096, 896);  // The second is an odd number of steps.
  CAPTURE(preset, pattern, k);
  const Target target = Target::named("H100");
  const LinearProblem problem({{6144, k, DType::bf16, Pattern::parse(pattern), Quant::parse(preset, DType::bf16)}}, 16);
  const std::vector<Candidate> candidates = problem.candidates(target);
  const auto likeliest = std::ranges::find(candidates, "warpgroup", &Candidate::family);
  REQUIRE(likeliest != candidates.end());
  const Compiled compiled = Nvrtc::newest().compile(problem.recipe(*likeliest, target).steps.back().kernel, target);
  INFO(compiled.flaw);
  CHECK(compiled.flaw.empty());
}

}  // namespace nmgen
