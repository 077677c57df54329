#include "cache/contents_text.hpp"
#include "runtime/chooser.hpp"
#include "tests/support/catch.hpp"
#include "tuner/operations.hpp"

namespace nmgen {

TEST_CASE("every shipped key names a problem, and resolves to a shipped winner") {
  const Contents shipped = parse_lines_with("verified", shipped_text());
  REQUIRE(shipped.trials.size() > 1000);
  for (const std::span<const Trial> trials : by_problem(shipped.trials)) {
    const Trial& winner = trials.front();
    CAPTURE(winner.gpu, winner.problem);
    const std::unique_ptr<Problem> problem = problem_of(winner.problem);
    REQUIRE(problem != nullptr);
    CHECK(Chooser(Target::named(winner.gpu), {}).choose(*problem).source == PlanSource::shipped_database);
  }
}

TEST_CASE("attention's keys lead back to their problems") {
  for (const char* key : {"attention heads=4 d=64 dtype=fp16 edges=262144 degree=16 reuse=4",
                          "attention-backward heads=4 d=64 dtype=bf16 edge_features=1 edges=32768 degree=4"}) {
    REQUIRE(problem_of(key) != nullptr);
    CHECK(problem_of(key)->key() == key);
    CHECK(problem_of(std::string(key) + " later=1") == nullptr);
  }
}

}  // namespace nmgen
