#include <algorithm>
#include <set>

#include "generator/compiler/compiler.hpp"
#include "generator/compiler/nvrtc.hpp"
#include "generator/linear/problem.hpp"
#include "generator/source.hpp"
#include "layouts/layout.hpp"
#include "tests/support/catch.hpp"
#include "tests/support/values.hpp"

namespace nmgen {
namespace {

const WeightInfo llama{4096, 14336, DType::bf16, {2, 4}};

}  // namespace

TEST_CASE("a tiling's text is canonical, and leaves out what is implied") {
  const std::vector<Axis> axes = {{"warps", {4, 8}}, {"split", {1, 2}, 1}, {"depth", {2}}};
  std::set<std::string> texts;
  Tiling::for_each(axes, [&](const Tiling& tiling) { texts.insert(tiling.text()); });
  CHECK(texts == std::set<std::string>{"depth=2 warps=4", "depth=2 warps=8", "depth=2 split=2 warps=4",
                                       "depth=2 split=2 warps=8"});
  CHECK(Tiling::parse("depth=2 warps=8", axes).value()["split"] == 1);
  for (const char* text : {"", "depth=2", "depth=2 warps=5", "depth=2 new=1 warps=4", "depth=2 warps=4; DROP"}) {
    CHECK(!Tiling::parse(text, axes));
  }
}

TEST_CASE("a problem's key holds all that a winner depends on, and not the activation") {
  CHECK(LinearProblem({llama}, 9).key() == "linear n=4096 k=14336 m=16 pattern=2:4 dtype=bf16");
  CHECK(LinearProblem({{8, 4, DType::fp32, {8, 32, 4, 1}}, Activation::silu, true}, 100000).key() ==
        "linear n=8 k=4 m=8192 pattern=8:32/4x1 dtype=fp32 gated=1");
  CHECK(LinearProblem({{8, 4, DType::fp16, {}, Quant::parse("w4a16,zero-points,group=64", DType::fp16)}}, 1).key() ==
        "linear n=8 k=4 m=1 pattern=dense dtype=fp16 quant=w4a16,group=64,zero-points");

  const Target h100 = Target::named("H100");
  const LinearProblem plain({llama}, 1);
  const LinearProblem activated({llama, Activation::gelu}, 1);
  const Candidate candidate = plain.candidates(h100).front();
  const Recipe first = plain.recipe(candidate, h100);
  const Recipe second = activated.recipe(candidate, h100);
  CHECK(first.fingerprint == second.fingerprint);
  CHECK(source_hash(first.steps.back().kernel.source) != source_hash(second.steps.back().kernel.source));
}

TEST_CASE("every problem has a candidate on every GPU, and each is found again by its text") {
  const Target target = Target::of_arch(GENERATE("sm_80", "sm_86", "sm_90", "sm_120"));
  const Pattern pattern = Pattern::parse(GENERATE("2:4", "dense", "63:64", "1:64", "32:64/128x128"));
  const WeightInfo weight{GENERATE(1, 50257), GENERATE(1, 59136), GENERATE(DType::fp32, DType::fp16), pattern};
  const LinearProblem problem({weight}, GENERATE(1, 100000));
  const std::vector<Candidate> candidates = problem.candidates(target);
  REQUIRE(!candidates.empty());
  for (const Candidate& candidate : {candidates.front(), candidates.back()}) {
    CHECK(problem.find(candidate.family, candidate.tiling.text(), target).value().tiling.text() ==
          candidate.tiling.text());
  }
  CHECK(!problem.find("retired", "", target));
}

TEST_CASE("fp8 activations are refused on a GPU without fp8, which still takes fp8 weights") {
  const auto candidates = [](const char* quant, const char* gpu) {
    return LinearProblem({{64, 64, DType::bf16, {}, Quant::parse(quant, DType::bf16)}}, 1)
        .candidates(Target::named(gpu));
  };
  CHECK_THROWS_WITH(candidates("w8a8-fp8", "A100"), contains("A100") && contains("w8a16-fp8"));
  CHECK(!candidates("w8a16-fp8", "A100").empty());
}

TEST_CASE("impossible shapes are refused") {
  CHECK_THROWS_WITH(LinearProblem({{0, 4}}, 1), contains("0x4"));
  CHECK_THROWS_WITH(LinearProblem({{7, 4}, Activation::silu, true}, 1), contains("gate") && contains("7"));
}

TEST_CASE("a weight comes back from its layout bit for bit") {
  const Pattern pattern =
      Pattern::parse(GENERATE("2:4", "dense", "3:32", "6:8", "5:11", "40:64", "2:4/3x5", "1:8/32x1", "2:3/16x24"));
  const WeightInfo info{38, GENERATE(1, 203, 256), GENERATE(DType::fp32, DType::bf16), pattern};
  const bool gated = GENERATE(false, true);
  const PackedWeight weight = random_weight(info, 1);
  const auto layout = Layout::of({.weight = info, .gated = gated});
  const PackedWeight back = layout->read(layout->write(weight), info);
  CHECK(std::ranges::equal(back.values.bytes, weight.values.bytes));
  CHECK(std::ranges::equal(back.metadata.bytes, weight.metadata.bytes));
}

TEST_CASE("a layout is within 3% of the least bytes") {
  const Pattern pattern = Pattern::parse(GENERATE("2:4", "2:8", "6:8", "3:32", "8:32", "16:32"));
  const WeightInfo info{4096, 4096, GENERATE(DType::fp32, DType::bf16), pattern};
  CHECK(static_cast<double>(Layout::of({info})->bytes()) <= 1.03 * static_cast<double>(info.packed_bytes()));
}

TEST_CASE("a plan's self-contained source compiles with no templates") {
  const Target h100 = Target::named("H100");
  const LinearProblem problem({llama}, 1);
  std::string source;
  for (const Step& step : problem.recipe(problem.candidates(h100).front(), h100).steps) source += step.kernel.source;
  const Kernel whole{"whole", self_contained(source)};
  CHECK_THAT(whole.source, !contains("#include"));
  CHECK(!Nvrtc::newest().compile(whole, h100).binary.empty());
}

}  // namespace nmgen
