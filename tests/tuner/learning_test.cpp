#include "tuner/learning.hpp"

#include <cmath>

#include "generator/linear/problem.hpp"
#include "runtime/chooser.hpp"
#include "support/random.hpp"
#include "tests/support/catch.hpp"
#include "tests/support/temporary_folder.hpp"
#include "tests/support/trials.hpp"
#include "tuner/operations.hpp"

namespace nmgen {
namespace {

/// An imaginary GPU, whose times follow a cost model of its own but for a little noise.
struct ImaginaryGpu {
  TemporaryFolder folder;
  Database database{folder / "tuning.db", Database::Access::write};
  Target target = Target::named("H100");
  CostModel truth = CostModel::parse("* 2 1 1 1 1 1 warpgroup 1 1.1 1 1.5 0.5 0.3 decode 1 1 3 0.6 3 2");

  static LinearProblem problem(int64_t n, int64_t k, int m) { return {{{n, k, DType::bf16, {2, 4}}}, m}; }

  void time(int64_t n, int64_t k, int noise_per_mille = 10) {
    Random random(n + k);
    for (const int m : {1, 16, 64}) {
      const LinearProblem timed = problem(n, k, m);
      std::vector<Trial> trials;
      for (const Candidate& candidate : timed.candidates(target)) {
        if (trials.size() == 32) break;
        const double noise = 1 + random.below(noise_per_mille + 1) / 1000.0;
        trials.push_back(trial_of(timed, candidate, target, truth.microseconds(candidate) * noise, Outcome::timed));
      }
      database.add_trials(trials);
    }
  }
};

}  // namespace

TEST_CASE_METHOD(ImaginaryGpu, "weights that are learnt from some shapes choose better for another") {
  time(4096, 4096);
  time(1024, 4096);
  CHECK_FALSE(learn_cost_weights(database, target));
  time(14336, 4096);
  time(4096, 14336);
  const Lesson lesson = learn_cost_weights(database, target).value();
  CHECK(lesson.shapes == 4);
  CHECK(lesson.learnt_regret < 0.02);
  CHECK(lesson.estimated_regret > 0.02);
  CHECK(database.cost_weights(target.gpu).samples == lesson.trials);

  double learnt = 0;
  double estimated = 0;
  Chooser chooser(target, folder / "tuning.db", {});
  for (const int m : {1, 8, 32}) {
    learnt += truth.microseconds(chooser.choose(problem(5120, 5120, m)).candidate);
    estimated += truth.microseconds(problem(5120, 5120, m).candidates(target).front());
  }
  CHECK(learnt < estimated);
}

TEST_CASE_METHOD(ImaginaryGpu, "weights that choose no better than the families' estimates are not kept") {
  truth = {};
  for (const int n : {1024, 4096, 14336}) time(n, 4096, 0);
  database.set_cost_weights({target.gpu, 1000, "* 1 2 3 4 5 6"});
  CHECK_FALSE(learn_cost_weights(database, target).value().is_kept());
  CHECK(database.cost_weights(target.gpu).weights.empty());
}

TEST_CASE_METHOD(ImaginaryGpu, "families that do not differ are given the same weights") {
  truth = CostModel::parse("* 1 0.4 3 3 0.3 0.3");
  for (const int n : {1024, 4096, 14336}) time(n, 4096, 50);
  REQUIRE(learn_cost_weights(database, target).value().is_kept());
  const CostModel learnt = CostModel::parse(database.cost_weights(target.gpu).weights);
  Candidate candidate = problem(4096, 4096, 16).candidates(target).front();
  const auto as = [&](std::string_view family) {
    candidate.family = family;
    return learnt.microseconds(candidate);
  };
  CHECK(as("decode") == as("warpgroup"));
}

TEST_CASE("weights do not overrule the estimates' choice of a family that they were not fitted to") {
  const std::vector<Candidate> estimated =
      LinearProblem({{1024, 1024, DType::fp32, {2, 4}}}, 1).candidates(Target::named("H100"));
  REQUIRE(estimated.front().family == "gather");
  CHECK(CostModel::parse("* 9 9 9 9 9 9 decode 1 1 1 1 1 1").ordered(estimated).front().family == "gather");
  CHECK(CostModel::parse("gather 9 9 9 9 9 9 decode 1 1 1 1 1 1").ordered(estimated).front().family == "decode");
}

TEST_CASE("a linear problem is read back from its key, and no other text is") {
  const WeightInfo quantised{96, 256, DType::fp16, {2, 4}, Quant::parse("w4a16,group=64", DType::fp16), true};
  const WeightInfo blocks{128, 256, DType::fp32, Pattern::parse("2:4/64x64")};
  for (const LinearProblem& problem : {LinearProblem({quantised, Activation::silu, true}, 100),
                                       LinearProblem({blocks, Activation::none, false, Fp32Products::exact}, 1),
                                       LinearProblem({blocks, Activation::none, false, Fp32Products::fast}, 1)}) {
    CHECK(LinearProblem::of_key(problem.key()).value().weight == problem.weight);
    CHECK_FALSE(LinearProblem::of_key(problem.key() + " later=1"));
  }
  CHECK_FALSE(LinearProblem::of_key("attention heads=1 d=128 dtype=fp16 edges=1024 degree=4"));
  CHECK_FALSE(LinearProblem::of_key("linear n=0 k=-4 m=1 pattern=2:4 dtype=bf16"));
}

}  // namespace nmgen
