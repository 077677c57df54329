#include "tuner/search.hpp"

#include <algorithm>
#include <csignal>
#include <set>
#include <thread>

#include "cache/contents_text.hpp"
#include "runtime/dispatcher.hpp"
#include "support/errors.hpp"
#include "tests/support/catch.hpp"
#include "tests/support/scoped_variable.hpp"
#include "tests/tuner/scripted_search.hpp"

namespace nmgen {

using namespace std::chrono_literals;

TEST_CASE_METHOD(ScriptedSearch, "the fastest candidate wins, and the runtime then needs no compiler") {
  const Trial winner = tune();
  CHECK(winner.tiling == tiling(trials - 1));
  CHECK(winner.microseconds == 950);
  CHECK(stored(Outcome::timed).size() == trials);
  CHECK(stored(Outcome::verified).size() == 1);

  const ScopedVariable forbidden("NMGEN_NO_COMPILE", "1");
  CHECK(resolved().source == PlanSource::user_database);
  CHECK(resolved().tiling == winner.tiling);

  Database database(user, Database::Access::write);
  CHECK(search(database, trials).settled(problem) == winner);
  CHECK(!search(database, trials + 1).settled(problem));
}

TEST_CASE_METHOD(ScriptedSearch, "a longer search that was cut short before its final is not settled") {
  Database database(user, Database::Access::write);
  CHECK(search(database, 1).tune(workload).tiling == tiling(0));
  for (int i = 1; i < trials; ++i) {
    Trial heat = verified(i, 1000 - 10 * i);
    heat.outcome = Outcome::timed;
    database.add_trials({&heat, 1});
  }
  CHECK(!search(database, trials).settled(problem));
  CHECK(tune().tiling == tiling(trials - 1));
}

TEST_CASE("a candidate in fp8 or fp32 is also checked on operands of one sign") {
  const auto [dtype, quant] = GENERATE(std::pair(DType::bf16, "w8a8-fp8"), std::pair(DType::fp32, "none"));
  emulator::EmulatedDevice device;
  // Only sums of one sign grow past this.
  device.tamper = [](const Kernel&, std::string_view, std::string text) {
    constexpr std::string_view right = "activations::none(x)";
    const size_t at = text.find(right);
    return at == std::string::npos ? text : text.replace(at, right.size(), "smaller(x, 10.0F)");
  };
  const LinearOperands operands(device, {{16, 512, dtype, {}, Quant::parse(quant, dtype)}});
  const LinearWorkload workload(operands, 1);
  Dispatcher dispatcher(device, {});
  CHECK_THAT(workload.check(dispatcher.resolve(workload.problem()).plan).fault, contains("on operands of one sign"));
}

TEST_CASE_METHOD(ScriptedSearch, "the fastest candidate does not win if one of its outputs is wrong") {
  plant(trials - 1, "static_cast<u16*>(arguments.y)[7] = 0;");
  const Trial winner = tune();
  const std::vector<Trial> wrong = stored(Outcome::wrong);
  REQUIRE(!wrong.empty());
  CHECK(wrong[0].tiling == tiling(trials - 1));
  CHECK_THAT(wrong[0].detail, contains("column 7"));
  CHECK(winner.microseconds > wrong[0].microseconds);
  CHECK(resolved().tiling == winner.tiling);
}

TEST_CASE_METHOD(ScriptedSearch, "a candidate that does not compile is rejected with the compiler's words") {
  plant(trials - 1, "no_such_function();");
  CHECK(tune().tiling != tiling(trials - 1));
  CHECK_THAT(stored(Outcome::rejected).at(0).detail, contains("no_such_function"));
}

TEST_CASE_METHOD(ScriptedSearch, "a layer whose every kernel spills is tuned all the same") {
  struct Spilling : Compiler {
    explicit Spilling(const Compiler& its_inner) : inner(its_inner) {}
    std::string version() const override { return inner.version(); }
    std::vector<std::string> options(const Target& target) const override { return inner.options(target); }
    Compiled compile(const Kernel& kernel, const Target& target) const override {
      return {inner.compile(kernel, target).binary, "4 bytes spill stores"};
    }
    const Compiler& inner;
  };
  const Spilling spilling(device.compiler());
  CHECK(tune_all({.max_trials = trials, .compiler = &spilling}, {job()})[0]->tiling == tiling(trials - 1));
}

TEST_CASE_METHOD(ScriptedSearch, "if all of its trials fail, a search goes on until a candidate is right") {
  plant(0, GENERATE("no_such_function();", "static_cast<u16*>(arguments.y)[7] = 0;"));
  CHECK(tune_all({1}, {job()})[0]->tiling == tiling(1));
  CHECK(resolved().tiling == tiling(1));
}

TEST_CASE_METHOD(ScriptedSearch, "a candidate that faults or hangs is recorded, and the search goes on") {
  const bool hangs = GENERATE(false, true);
  plant(trials - 1, hangs ? "for (volatile int i = 0; i == 0;) {}" : "static_cast<u16*>(arguments.y)[-1000] = 0;");
  supervise([&](const Announce& announce) { tune(announce); },
            [&](const Trial& trial) {
              Database(user, Database::Access::write).add_trials({&trial, 1});
            },
            2s);
  const std::vector<Trial> crashed = stored(Outcome::crashed);
  REQUIRE(std::ranges::count(crashed, tiling(trials - 1), &Trial::tiling) == 1);
  CHECK_THAT(crashed[0].detail, contains(hangs ? "still running" : "allocation"));
  CHECK(resolved().source == PlanSource::user_database);
  CHECK(std::ranges::count(crashed, resolved().tiling, &Trial::tiling) == 0);
}

TEST_CASE_METHOD(ScriptedSearch, "a clear loser is dropped after one lap, and the finalists take their laps in turn") {
  std::vector<int> laps;
  device.scripted_time = [&](const Kernel& kernel) {
    if (index_of(kernel) < 0) return 1.0;  // The spacer.
    laps.push_back(index_of(kernel));
    return laps.back() == 2 ? 4000.0 : 2000.0 + laps.back();  // So long that one launch is a lap.
  };
  tune();
  CHECK(std::ranges::count(laps, 2) == 2);  // The first is its warm-up.
  CHECK(std::ranges::count(laps, 5) == 4);
  CHECK(std::vector(laps.end() - 8, laps.end()) == std::vector{0, 1, 3, 4, 0, 1, 3, 4});
}

TEST_CASE_METHOD(ScriptedSearch, "each timed call follows a kernel that releases nothing, whose time is taken off") {
  std::vector<Kernel> launched;
  device.scripted_time = [&](const Kernel& kernel) {
    launched.push_back(kernel);
    return index_of(kernel) < 0 ? 500.0 : 2000.0;
  };
  CHECK(tune().microseconds == 2000);
  const Kernel& before_last = launched[launched.size() - 2];
  CHECK((index_of(launched.back()) >= 0 && index_of(before_last) < 0 && !before_last.pdl));
}

TEST_CASE_METHOD(ScriptedSearch, "a neighbour's kernel wins if it is less than 2% slower than the fastest") {
  const double shared_time = GENERATE(1015.0, 1025.0);
  device.scripted_time = [&](const Kernel& kernel) {
    return index_of(kernel) == 20 ? shared_time : 1000.0 + index_of(kernel);
  };
  Database database(user, Database::Access::write);
  Trial neighbour = verified(20, 1.0);  // The cost model would not have tried it.
  neighbour.problem = "a neighbour";
  database.add_trials({&neighbour, 1});

  Job shares = job();
  shares.neighbours = {neighbour.problem};
  CHECK(tune_all({trials}, {shares})[0]->tiling == tiling(shared_time < 1020 ? 20 : 0));
  CHECK(resolved().tiling == tiling(shared_time < 1020 ? 20 : 0));
  CHECK(stored(Outcome::timed).size() == trials);

  shares.make_workload = nullptr;  // Nothing is left to time.
  CHECK(tune_all({trials}, {shares})[0]->tiling == resolved().tiling);
}

TEST_CASE_METHOD(ScriptedSearch, "a job's neighbours are the buckets beside its own") {
  const auto key = [&](int m) { return LinearProblem(operands.spec, m).key(); };
  CHECK(job(1).neighbours == std::vector{key(2)});
  CHECK(job(256).neighbours == std::vector{key(192), key(384)});
  CHECK(job(8192).neighbours == std::vector{key(6144)});
}

TEST_CASE_METHOD(ScriptedSearch, "what is best on another GPU is tried first") {
  Trial elsewhere = verified(20, 1.0);
  elsewhere.gpu = "another GPU";
  shipped = to_text({{elsewhere}});
  CHECK(tune_all({1}, {job()})[0]->tiling == tiling(20));
}

TEST_CASE_METHOD(ScriptedSearch, "a family that is close behind is tried, however many of the favourite's come first") {
  constexpr int count = 8;
  const LinearProblem large({{6144, 4096, DType::bf16, {2, 4}}}, 1);
  const std::vector<Candidate> estimated = large.candidates(device.target());
  const std::string_view favourite = estimated.front().family;
  REQUIRE(std::ranges::count(std::span(estimated).first(count), favourite, &Candidate::family) == count);

  const Database database(user, Database::Access::write);
  const std::vector<Entry> entries = Shortlister{device, database, {}, {}}.entries(large, {}, count);
  CHECK(std::ranges::count_if(entries, [&](const Entry& entry) { return entry.trial.family != favourite; }) == 2);
}

TEST_CASE_METHOD(ScriptedSearch, "a later job compiles while an earlier one is timed") {
  std::set<std::string> kernels;
  for (const int m : {4, 8}) {
    const LinearProblem each = LinearProblem(operands.spec, m);
    for (const Step& step : each.recipe(each.candidates(device.target())[0], device.target()).steps) {
      kernels.insert(step.kernel.source);
    }
  }
  const int64_t with_spacer = std::ssize(kernels) + 1;
  int compiled_during_first_lap = 0;
  device.scripted_time = [&](const Kernel& /*kernel*/) {
    for (int poll = 0; poll < 6000 && device.compilations() < with_spacer; ++poll) {
      std::this_thread::sleep_for(10ms);
    }
    if (compiled_during_first_lap == 0) compiled_during_first_lap = device.compilations();
    return 2000.0;
  };
  tune_all({1}, {job(4), job(8)});
  CHECK(compiled_during_first_lap == with_spacer);
  CHECK(device.compilations() == with_spacer);
}

TEST_CASE_METHOD(ScriptedSearch, "a budget gives every problem a winner before it gives any all its trials") {
  const std::vector<Job> jobs = {job(4), job(8)};
  const auto tried = [&](const Job& each) {
    const auto all = Database(user, Database::Access::read).trials(device.target().gpu, each.problem->key());
    return std::ranges::count(all, Outcome::timed, &Trial::outcome);
  };
  SearchOptions options{trials};
  const auto stop_after = [&](int64_t winners) {
    options.is_out_of_time = [=, this] {
      return std::ssize(Database(user, Database::Access::read).contenders()) >= winners;
    };
    return tune_all(options, jobs);
  };
  CHECK_FALSE(stop_after(0)[0]);
  CHECK_FALSE(stop_after(1)[1]);
  CHECK(stop_after(2)[1]);
  CHECK(tried(jobs[0]) == 2);
  CHECK(tried(jobs[1]) == 2);
  CHECK(stop_after(0)[1]);  // It still has the winner from before.

  CHECK(stop_after(99)[0]->tiling == tiling(trials - 1));
  CHECK(tried(jobs[0]) == trials);
}

TEST_CASE("crashes stop the search only when many are on one problem") {
  std::vector<Trial> crashes;
  const auto record = [&](const Trial& trial) { crashes.push_back(trial); };
  const auto work = [&](const Announce& announce) {
    const Trial candidate{.problem = "m=" + std::to_string(std::min<size_t>(crashes.size(), 10))};
    announce(&candidate);
    std::raise(SIGKILL);
  };
  CHECK_THROWS_WITH(supervise(work, record, 60s), contains("8 candidates crashed on m=10"));
  CHECK(crashes.size() == 18);
}

TEST_CASE("a candidate is blamed for a death while it runs, but not for a slow compile or an error of the host") {
  const Trial candidate{.gpu = "gpu", .problem = "problem", .family = "family", .tiling = "a=1", .kernel = "hash"};
  std::vector<Trial> crashes;
  const auto record = [&](const Trial& trial) { crashes.push_back(trial); };
  const auto work = [&](const Announce& announce) {
    announce(&candidate);
    if (crashes.empty()) std::raise(SIGKILL);
    announce(nullptr);
    std::this_thread::sleep_for(700ms);  // Compiling may take any time.
    announce(&candidate);
    fail("the disk is full");
  };
  CHECK_THROWS_WITH(supervise(work, record, 500ms), "the disk is full");
  REQUIRE(crashes.size() == 1);
  CHECK(crashes[0].tiling == "a=1");
  CHECK(crashes[0].outcome == Outcome::crashed);
}

}  // namespace nmgen
