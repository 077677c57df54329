#include <future>

#include "cache/contents_text.hpp"
#include "support/errors.hpp"
#include "tests/support/catch.hpp"
#include "tests/support/file_trouble.hpp"
#include "tests/support/recorded_warnings.hpp"
#include "tests/support/scoped_variable.hpp"
#include "tests/support/small_layer.hpp"

namespace nmgen {
namespace {

void store(const std::filesystem::path& path, const std::vector<Trial>& trials) {
  Database(path, Database::Access::write).add_trials(trials);
}

}  // namespace

TEST_CASE_METHOD(SmallLayer, "a problem resolves from the user's database, then the shipped one, then the cost model") {
  CHECK(resolved().source == PlanSource::cost_model);
  CHECK(resolved().tiling == candidates[0].tiling.text());

  shipped = to_text({{verified(1, 1.0)}});
  CHECK(resolved().source == PlanSource::shipped_database);
  CHECK(resolved().tiling == candidates[1].tiling.text());

  store(user, {verified(2, 9.0), verified(3, 8.0)});
  CHECK(resolved().source == PlanSource::user_database);
  CHECK(resolved().tiling == candidates[3].tiling.text());
}

TEST_CASE_METHOD(SmallLayer,
                 "a winner of the current kernel is preferred, and one that no longer exists is passed over") {
  Trial retired = verified(0, 1.0);
  retired.tiling = "warps=3";
  Trial outdated = verified(1, 2.0);
  outdated.kernel = "earlier";
  Trial elsewhere = verified(3, 0.5);
  elsewhere.gpu = "another GPU";
  store(user, {retired, outdated, elsewhere});
  CHECK(resolved().tiling == candidates[1].tiling.text());

  store(user, {verified(2, 3.0)});
  CHECK(resolved().tiling == candidates[2].tiling.text());
}

TEST_CASE_METHOD(SmallLayer, "a dispatcher sees a new winner once it forgets its plans, and the old plan survives") {
  Dispatcher dispatcher(device, user, {});
  const ResolvedPlan& untuned = dispatcher.resolve(problem);
  store(user, {verified(1, 1.0)});
  CHECK(&dispatcher.resolve(problem) == &untuned);

  dispatcher.forget_plans();
  CHECK(dispatcher.resolve(problem).info.source == PlanSource::user_database);
  CHECK(untuned.info.source == PlanSource::cost_model);
}

TEST_CASE_METHOD(SmallLayer, "a kernel that failed the user's tuning is never chosen") {
  Trial wrong = verified(0, 1.0);
  wrong.outcome = Outcome::wrong;
  shipped = to_text({{verified(0, 1.0)}});
  store(user, {wrong});
  CHECK(resolved().source == PlanSource::cost_model);
  CHECK(resolved().tiling == candidates[1].tiling.text());
}

TEST_CASE_METHOD(SmallLayer, "kernels compile at first use, once, and a second process compiles none") {
  Dispatcher dispatcher(device, user, {});
  CHECK(device.compilations() == 0);
  std::vector<std::future<const ResolvedPlan*>> threads(4);
  for (auto& thread : threads) thread = std::async(std::launch::async, [&] { return &dispatcher.resolve(problem); });
  const ResolvedPlan* first = &dispatcher.resolve(problem);
  for (auto& thread : threads) CHECK(thread.get() == first);
  const auto kernels = std::ssize(problem.recipe(candidates[0], device.target()).steps);
  CHECK(device.compilations() == kernels);
  CHECK(device.launched().empty());

  const ScopedVariable forbidden("NMGEN_NO_COMPILE", "1");
  Dispatcher second(device, user, {});
  CHECK_THAT(workload.check(second.resolve(problem).plan).fault, no_fault());
  CHECK(device.compilations() == kernels);
  CHECK_THROWS_WITH(second.resolve(LinearProblem(operands.spec, 1)),
                    contains("NMGEN_NO_COMPILE") && contains("nmgen compile"));
}

TEST_CASE_METHOD(SmallLayer, "a damaged database costs one warning, and is left as it was") {
  const std::string damaged(8192, 'x');
  put_file(user, damaged);
  RecordedWarnings warnings;
  Dispatcher dispatcher(device, user, {});
  const Verdict verdict = workload.check(dispatcher.resolve(problem).plan);
  dispatcher.resolve(LinearProblem(operands.spec, 1));

  CHECK_THAT(verdict.fault, no_fault());
  REQUIRE(warnings.messages.size() == 1);
  CHECK_THAT(warnings.messages[0], contains(user.string()));
  CHECK(file_contents(user) == damaged);
}

TEST_CASE_METHOD(SmallLayer, "a database that is locked, full or cut short never stops a call") {
  const std::string trouble = GENERATE("locked", "full", "cut");
  CAPTURE(trouble);
  resolved();  // The emulator's compiler needs a disk too, unless it has met the kernel before.
  std::filesystem::remove(user);
  store(user, {verified(0, 1.0)});
  // A full disk is a limit on every file's size, and the emulator loads a kernel from a file.
  Database(user, Database::Access::write).add({.cubins = {{"ballast", std::vector<std::byte>(1 << 20)}}});
  if (trouble == "cut") std::filesystem::resize_file(user, std::filesystem::file_size(user) / 2);
  const std::string before = file_contents(user);

  RecordedWarnings warnings;
  Dispatcher dispatcher(device, user, {});
  {
    std::optional<ExclusiveLock> lock;
    std::optional<FullDisk> full;
    if (trouble == "locked") lock.emplace(user);
    if (trouble == "full") full.emplace(before.size());
    dispatcher.resolve(problem);
  }
  CHECK_THAT(workload.check(dispatcher.resolve(problem).plan).fault, no_fault());
  CHECK(warnings.messages.size() == 1);
  CHECK((file_contents(user) == before));
}

TEST_CASE_METHOD(SmallLayer, "shipped results serve only their own GPU, and fp16 takes those of bf16") {
  Trial elsewhere = verified(2, 0.5);
  elsewhere.gpu = "another GPU";
  Trial rival = verified(3, 0.7);
  rival.outcome = Outcome::timed;
  shipped = to_text({{elsewhere, rival, verified(1, 1.0)}});
  CHECK(resolved().tiling == candidates[1].tiling.text());

  Chooser chooser(device.target(), user, ShippedResults(shipped));
  const Choice half = chooser.choose(LinearProblem({{64, 512, DType::fp16, {2, 4}}}, 4));
  CHECK(half.source == PlanSource::shipped_database);
  CHECK(half.candidate.tiling.text() == candidates[1].tiling.text());
  CHECK(chooser.choose(LinearProblem({{64, 512, DType::fp32, {2, 4}}}, 4)).source == PlanSource::cost_model);
}

TEST_CASE_METHOD(SmallLayer, "a loosened weight takes the winner of the layer whose kernels it runs") {
  const auto problem_of = [](std::string_view pattern, std::string_view quant) {
    return *LinearProblem::of_key(fmt::format("linear n=64 k=512 m=4 pattern={} dtype=bf16 quant={}", pattern, quant));
  };
  const auto [own, held, quant] = GENERATE(table<std::string_view, std::string_view, std::string_view>(
      {{"6:8", "dense", "w4a16"}, {"2:8", "2:4", "w4a16"}, {"16:32", "unstructured:50%", "w8a8-fp8"}}));
  const LinearProblem loosened = problem_of(own, quant);
  const LinearProblem twin = problem_of(held, quant);
  const auto chosen = [&] { return Chooser(device.target(), user, ShippedResults(shipped)).choose(loosened); };

  const Trial twins = trial_of(twin, twin.candidates(device.target()).at(2), device.target(), 1.0);
  shipped = to_text({{twins}});
  CHECK(chosen().source == PlanSource::shipped_database);
  CHECK(chosen().recipe.fingerprint == twins.kernel);

  const Trial owns = trial_of(loosened, loosened.candidates(device.target()).at(1), device.target(), 2.0);
  store(user, {owns});
  CHECK(chosen().recipe.fingerprint == owns.kernel);

  Trial failed = trial_of(twin, twin.candidates(device.target()).at(1), device.target(), 2.0);
  failed.outcome = Outcome::wrong;
  store(user, {failed});
  CHECK(chosen().recipe.fingerprint == twins.kernel);
}

TEST_CASE_METHOD(SmallLayer, "a published form of a quant takes the tiling that won for the plain one") {
  const auto problem_of = [](std::string_view quant) {
    return *LinearProblem::of_key(fmt::format("linear n=64 k=512 m=4 pattern=dense dtype=bf16 quant={}", quant));
  };
  const auto [plain, options, is_taken] =
      GENERATE(table<std::string, std::string, bool>({{"w4a16", ",zero-points,group-ids", true},
                                                      {"w8a8-fp8", ",tensor,static", true},
                                                      {"w8a8-fp8", ",block", false}}));
  const LinearProblem twin = problem_of(plain);
  const Trial twins = trial_of(twin, twin.candidates(device.target()).at(2), device.target(), 1.0);
  shipped = to_text({{twins}});
  const Choice choice = Chooser(device.target(), user, ShippedResults(shipped)).choose(problem_of(plain + options));
  CHECK(choice.source == (is_taken ? PlanSource::shipped_database : PlanSource::cost_model));
  if (is_taken) CHECK(choice.candidate.tiling.text() == twins.tiling);
}

TEST_CASE_METHOD(SmallLayer, "a GPU with no winner takes that of its nearest sibling, and says so") {
  Trial h200 = verified(2, 0.5);
  h200.gpu = "NVIDIA H200";
  shipped = to_text({{verified(1, 1.0), h200}});
  const auto choice_on = [&](const char* gpu) {
    return Chooser(Target::named(gpu), user, ShippedResults(shipped)).choose(problem);
  };
  const Choice taken = choice_on(GENERATE("H100-NVL", "H100-PCIe", "H800"));
  CHECK(taken.source == PlanSource::sibling);
  CHECK(taken.sibling == device.target().gpu);
  CHECK(taken.candidate.tiling.text() == candidates[1].tiling.text());
  CHECK(choice_on("H200-NVL").sibling == h200.gpu);
  CHECK(choice_on("B200").source == PlanSource::cost_model);

  store(user, {verified(3, 2.0)});
  CHECK(choice_on("H800").candidate.tiling.text() == candidates[3].tiling.text());
  CHECK(choice_on("H200").source == PlanSource::shipped_database);
}

TEST_CASE("no kernel is chosen whose clusters the driver has no room for") {
  const LinearProblem problem({{1024, 14336, DType::bf16, {2, 4}}}, GENERATE(1, 128));
  const auto cluster_on = [&](const Target& target) {
    return Chooser(target, {}).choose(problem).recipe.steps.back().kernel.cluster;
  };
  Target target = Target::named("H100");
  const int usual = cluster_on(target);
  REQUIRE(usual > 1);
  target.cluster_room = {132, 132, 120, 128, 120, 120, 126, 128};
  CHECK(cluster_on(target) == usual);
  target.cluster_room = {132};
  CHECK(cluster_on(target) == 1);
}

TEST_CASE_METHOD(SmallLayer, "an untuned problem takes the choice of the cost weights that have learnt the most") {
  const std::string family(candidates[0].family);
  const std::string penalty = "* 1 1 1 1 1 1 " + family + " 1 1 99 1 1 0.01";
  shipped = to_text({.cost_weights = {{device.target().gpu, 100, penalty}}});
  const auto chosen = [&] { return Chooser(device.target(), user, ShippedResults(shipped)).choose(problem).candidate; };
  CHECK(chosen().tiling.text() != candidates[0].tiling.text());

  Database database(user, Database::Access::write);
  database.set_cost_weights({device.target().gpu, 99, family + " 1 1 1 1 1 1"});
  CHECK(chosen().tiling.text() != candidates[0].tiling.text());
  database.set_cost_weights({device.target().gpu, 101, GENERATE("decode 1 1 1 1 1 1", "decode 1 1 nonsense")});
  CHECK(chosen().tiling.text() == candidates[0].tiling.text());
}

TEST_CASE_METHOD(SmallLayer,
                 "x is staged only when it is not aligned, and a call that lacks the workspace is refused") {
  Dispatcher dispatcher(device, user, {});
  const Plan& plan = dispatcher.resolve(problem).plan;
  LinearCall call{.weights = operands.weights.get(), .x = workload.x(), .y = workload.y(), .m = 4};
  plan.run(bind(operands.spec, call));
  CHECK(device.launched().size() == 1);

  call.x_stride = 513;
  CHECK_THROWS_WITH(plan.run(bind(operands.spec, call)), contains("workspace of 4096 bytes"));
  CHECK(device.launched().size() == 1);

  const auto workspace = device.allocate(4096);
  call.workspace = workspace.get();
  call.workspace_bytes = 4096;
  plan.run(bind(operands.spec, call));
  CHECK(device.launched().size() == 3);
}

TEST_CASE("a call with no room to unsqueeze its weight takes a plan that needs none") {
  const TemporaryFolder folder;
  emulator::EmulatedDevice device;
  const LinearOperands operands(device,
                                {{64, 128, DType::bf16, Pattern::parse("50%"), Quant::parse("w8a8-fp8", DType::bf16)}});
  const LinearWorkload workload(operands, 513);
  const std::vector<Candidate> candidates = workload.problem().candidates(device.target());
  const Candidate& unsqueezed = *std::ranges::find(candidates, "unsqueezed", &Candidate::family);
  store(folder / "user.db", {trial_of(workload.problem(), unsqueezed, device.target(), 1.0)});

  LinearOp op(operands.spec, folder / "user.db");
  LinearCall call{.weights = operands.weights.get(), .x = workload.x(), .y = workload.y(), .m = 513};
  const auto workspace = device.allocate(op.workspace_bytes(513));
  call.workspace = workspace.get();
  call.workspace_bytes = op.workspace_bytes(513) - 1;
  op.run(device, call);
  CHECK(device.launched().size() == 2);

  call.workspace_bytes = op.workspace_bytes(513);
  op.run(device, call);
  CHECK(device.launched().at(2) == "nmgen_unsqueeze_64x128");

  const Plan& plan = op.resolve(device, 513).plan;
  CHECK_THAT(workload.check(plan).fault, no_fault());
  call.workspace_bytes -= 1;
  CHECK_THROWS_WITH(plan.run(bind(operands.spec, call)), contains("needs a workspace"));
}

TEST_CASE("a lone row of x is staged if it ends inside a piece, which a copy would read past") {
  emulator::EmulatedDevice device;
  const LinearOperands operands(device, {{14, 345, DType::bf16, {2, 4}}});
  const LinearWorkload workload(operands, 1);
  Dispatcher dispatcher(device, {}, {});
  CHECK_THAT(workload.check(dispatcher.resolve(workload.problem()).plan).fault, no_fault());
  CHECK(device.launched().at(0) == "nmgen_stage_x_345");
}

TEST_CASE_METHOD(SmallLayer, "a bad argument is named before it reaches a kernel") {
  const LinearCall good{.weights = operands.weights.get(), .x = workload.x(), .y = workload.y(), .m = 4};
  const auto with = [&](auto LinearCall::*field, auto value) {
    LinearCall call = good;
    call.*field = value;
    bind(operands.spec, call);
  };
  CHECK_THROWS_WITH(with(&LinearCall::m, -1), contains("m is -1"));
  CHECK_THROWS_WITH(with(&LinearCall::x, nullptr), contains("x is null"));
  CHECK_THROWS_WITH(with(&LinearCall::x, good.y), contains("in place"));
  CHECK_THROWS_WITH(with(&LinearCall::weights, operands.weights.get() + 8), contains("weights is not aligned"));
  LinearCall in_place = good;
  in_place.residual = good.y;
  in_place.y_stride = 128;
  CHECK_THROWS_WITH(bind(operands.spec, in_place), contains("residual_stride must be 128"));
  CHECK_THROWS_WITH(with(&LinearCall::y_stride, 63), contains("y_stride is 63") && contains("64"));
}

}  // namespace nmgen
