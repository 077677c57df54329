// What the emulator catches that a GPU may hide. None of these kernels may run on one.
#include <bit>
#include <cmath>
#include <set>

#include "tests/emulator/emulated_device.hpp"
#include "tests/emulator/tiny_kernel.hpp"
#include "tests/support/catch.hpp"

namespace nmgen::emulator {
namespace {

Words run(const TinyKernel& tiny, const char* gpu = "H100", uint64_t seed = 1) {
  EmulatedDevice device(Target::named(gpu), seed);
  return tiny.run_on(device);
}

std::string fault_of(const TinyKernel& tiny, const char* gpu = "H100") {
  try {
    run(tiny, gpu);
  } catch (const DeviceFault& fault) {
    return fault.what();
  }
  return "no fault";
}

/// One thread, with a matrix of 16 by 16 words on each side, whose box is 8 rows: 512 bytes.
TinyKernel with_boxes(const std::string& body) {
  const TiledMatrix matrix{
      .element_bytes = 4, .rows = 16, .columns = 16, .row_bytes = 64, .box_rows = 8, .box_columns = 16};
  return {.body =
              "const auto load = [&](u32* to, int row) { tma_load(to, in_map, 0, row, barriers); };"
              "initialize(barriers, 1);" +
              body,
          .threads = 1,
          .in_matrix = matrix,
          .out_matrix = matrix};
}

/// A warpgroup whose weights and x are all 1, so that a product adds 16 to each sum.
TinyKernel with_ones(const std::string& body) {
  return {.body = R"(
    constexpr u32 ones = 0x3c003c00;
    shared4[t] = {ones, ones, ones, ones};
    if (t < 16) shared4[128 + t] = shared4[t];
    sync_block();
    float sums[8] = {};
    const u64 weights = describe_weights(shared + 512, 0);
    const auto multiply = [&] { wgmma<fp16>(sums, weights, describe_x(shared)); };)" +
                  body,
          .threads = 128};
}

float as_float(uint32_t bits) { return std::bit_cast<float>(bits); }

}  // namespace

TEST_CASE("shared memory starts poisoned in every block") {
  const Words out = run(
      {.body = "out[block] = shared[5]; shared[5] = 0;", .threads = 1, .clusters = 2, .input = {}, .output_words = 2});
  CHECK(out == Words{poisoned, poisoned});
}

TEST_CASE("a fault names the kernel, the thread and the cause") {
  CHECK(fault_of({.body = "if (block == 2 && t == 37) out[0] = in[256];", .threads = 64, .clusters = 3}) ==
        "tiny: block 2, warp 1, lane 5: a load of 4 bytes is out of bounds, at byte 1024 of an allocation of 1024");
}

TEST_CASE("an access out of bounds faults") {
  const std::string body = GENERATE(as<std::string>{}, "out[225 + t] = 0;", "out[t] = in[t - 1];",
                                    "out4[t] = in4[33 + t];", "shared[993 + t] = 0;", "out[t] = shared[t - 1];",
                                    "stream_weights(in4 + 64);", "copy_async(shared4, in4 + 64, 1);",
                                    "copy_async(shared4 + 256, in4, 16);", "load_matrices(shared4 + 225 + t);");
  CAPTURE(body);
  CHECK_THAT(fault_of({body}), contains("out of bounds"));
}

TEST_CASE("a misaligned access faults") {
  const std::string body =
      GENERATE(as<std::string>{}, "out[0] = *(const u32*)((const u8*)in + 2);", "*(Words4*)(out + 2) = in4[0];",
               "out4[0] = *(Words4*)(shared + 2);", "stream_weights((const Words4*)(in + 2));",
               "copy_async(shared4, in + 2, 8);", "copy_async((Words4*)(shared + 2), in, 8);",
               "load_matrices((Words4*)(shared + 2));");
  CAPTURE(body);
  CHECK_THAT(fault_of({body}), contains("misaligned"));
}

TEST_CASE("undefined arithmetic and indices fault, with their line") {
  CHECK_THAT(fault_of({"u32 own[4] = {};\nout[t] = own[t];"}), contains("out of its array's bounds at body:2"));
  CHECK_THAT(fault_of({"out[t] = 1U << (t + 1);"}), contains("lane 31: a shift out of range"));
  CHECK_THAT(fault_of({"out[t] = t * 0x7000000;"}), contains("a signed overflow"));
  CHECK_THAT(fault_of({"out[t] = 100 / t;"}), contains("lane 0: a division by zero"));
}

TEST_CASE("TMA checks both ends of a box") {
  CHECK_THAT(fault_of(with_boxes("load(shared + 16, 0);")), contains("misaligned"));
  CHECK_THAT(fault_of(with_boxes("load(shared + 928, 0);")), contains("out of bounds"));
  CHECK_THAT(fault_of(with_boxes("tma_store(out_map, 1, 0, shared);")), contains("misaligned"));
  CHECK_THAT(fault_of({"tma_store(out_map, 0, 0, shared);"}), contains("not encoded"));

  TinyKernel past_the_allocation = with_boxes("load(shared, 9);");
  past_the_allocation.in_matrix->rows = 17;
  CHECK_THAT(fault_of(past_the_allocation), contains("in tma_load") && contains("out of bounds"));
}

TEST_CASE("an asynchronous copy is poison until the wait that covers it") {
  const Words out = run({.body = R"(
    shared[0] = 1;
    copy_async(shared4, in4, 16);
    wait_for_copies<0>();
    out[0] = shared[0];
    commit_copies();
    wait_for_copies<1>();
    out[1] = shared[0];
    wait_for_copies<0>();
    out[2] = shared[0];)",
                         .threads = 1,
                         .output_words = 3});
  CHECK(out == Words{poisoned, poisoned, 7});
}

TEST_CASE("a box is poison until its barrier is waited for") {
  const Words out = run(with_boxes(R"(
    shared[0] = 1;
    arrive_expecting(barriers, 512);
    load(shared, 0);
    wait(barriers, 1);
    out[0] = shared[0];
    wait(barriers, 0);
    out[1] = shared[0];)"));
  CHECK(out[0] == poisoned);
  CHECK(out[1] == 7);
}

TEST_CASE("a barrier's counts must match what happens") {
  CHECK_THAT(fault_of(with_boxes("arrive_expecting(barriers, 1024); load(shared, 0); wait(barriers, 0);")),
             contains("deadlock"));
  CHECK_THAT(fault_of(with_boxes("load(shared, 0); wait(barriers, 0);")), contains("deadlock"));
  CHECK_THAT(fault_of(with_boxes("arrive_expecting(barriers, 256); load(shared, 0); wait(barriers, 0);")),
             contains("expects 256 bytes, and its loads bring 512"));
  CHECK_THAT(fault_of(with_boxes("arrive_expecting(barriers, 512); arrive(barriers);")),
             contains("has all its arrivals"));
  CHECK_THAT(fault_of(with_boxes("wait(barriers + 1, 1);")), contains("not initialised"));
}

TEST_CASE("a stored box is read when it is waited for") {
  const Words out = run(with_boxes(R"(
    shared[0] = 1;
    publish_to_tma();
    tma_store(out_map, 0, 0, shared);
    commit_stores();
    wait_for_stores_to_read<1>();
    shared[0] = 2;
    wait_for_stores_to_read<0>();)"));
  CHECK(out[0] == 2);
}

TEST_CASE("a box may be stored only after its writes are published") {
  CHECK_THAT(fault_of(with_boxes("publish_to_tma(); shared[127] = 1; tma_store(out_map, 0, 0, shared);")),
             contains("no publish_to_tma"));
}

TEST_CASE("a block may not end with work in flight") {
  CHECK_THAT(fault_of({"copy_async(shared4 + t, in4, 16); commit_copies();"}), contains("copy_async in flight"));
  CHECK_THAT(fault_of(with_boxes("arrive_expecting(barriers, 512); load(shared, 0);")), contains("load in flight"));
  CHECK_THAT(fault_of(with_boxes("tma_store(out_map, 0, 0, shared); commit_stores();")),
             contains("before its tma_store has read"));
  CHECK_THAT(fault_of(with_ones("begin_products(); multiply(); commit_products();")), contains("wgmma in flight"));
}

TEST_CASE("wgmma changes its sums at the wait that covers it") {
  const Words out = run(with_ones(R"(
    begin_products();
    for (int i = 0; i < 2; ++i) multiply(), commit_products();
    out[0] = as_bits(sums[0]);
    wait_for_products<1>();
    out[1] = as_bits(sums[0]);
    wait_for_products<0>();
    out[2] = as_bits(sums[0]);)"));
  CHECK(as_float(out[0]) == 0);
  CHECK(as_float(out[1]) == 16);
  CHECK(as_float(out[2]) == 32);
}

TEST_CASE("x that changes under a wgmma gives NaN for that token") {
  const Words out = run(with_ones(R"(
    begin_products(), multiply(), commit_products();
    sync_block();
    shared[0] = 0;
    wait_for_products<0>();
    if (t == 0) out[0] = as_bits(sums[0]), out[1] = as_bits(sums[1]);)"));
  CHECK(std::isnan(as_float(out[0])));
  CHECK(as_float(out[1]) == 16);
}

TEST_CASE("a pinned fragment may change only once its wgmma is done") {
  const auto with_fragments = [](int count) {
    return with_ones("Words4 fragments[" + std::to_string(count) + R"(];
    for (u32 i = 0; i < 4; ++i) {
      Words4& fragment = fragments[i % (sizeof fragments / sizeof(Words4))];
      fragment = {i, i, i, i};
      pin(fragment);
      begin_products(), wgmma<fp16>(sums, fragment, describe_x(shared)), commit_products();
      wait_for_products<1>();
    }
    wait_for_products<0>();)");
  };
  CHECK_THAT(fault_of(with_fragments(1)), contains("a fragment changed under a wgmma"));
  CHECK(fault_of(with_fragments(2)) == "no fault");
}

TEST_CASE("wgmma takes a temporary fragment as it was at the start") {
  const Words out = run(with_ones(R"(
    begin_products();
    for (u32 i = 0; i < 2; ++i) wgmma<fp16>(sums, Words4{ones, ones, i * ones, i * ones}, describe_x(shared));
    commit_products(), wait_for_products<0>();
    out[t] = as_bits(sums[0]);)"));
  CHECK(as_float(out[0]) == 24);
}

TEST_CASE("fp8 faults on a GPU without it") {
  const std::string body =
      GENERATE(as<std::string>{}, "out[t] = round_to_fp8_pair(1, 2);", "float sums[4] = {}; mma<fp8>(sums, {}, 0, 0);");
  CHECK_THAT(fault_of({body}, "A100"), contains("fp8 needs sm_89"));
}

TEST_CASE("wgmma needs a fence, a whole warpgroup and an aligned tile") {
  CHECK_THAT(fault_of(with_ones("begin_products(); wait_for_products<0>(); multiply();")),
             contains("no begin_products"));
  CHECK_THAT(fault_of({.body = "begin_products();", .threads = 96}), contains("whole warpgroup"));
  CHECK_THAT(fault_of(with_ones("begin_products(); wgmma<fp16>(sums, weights, describe_x(shared + 32));")),
             contains("misaligned"));
  CHECK_THAT(fault_of(with_ones("begin_products(); wgmma<fp16>(sums, weights, describe_x(shared + 768));")),
             contains("out of bounds"));
}

TEST_CASE("taking more registers than were handed back is a deadlock") {
  CHECK_THAT(fault_of({.body = "t < 128 ? lower_registers<40>() : raise_registers<240>();", .threads = 384}),
             contains("deadlock") && contains("raise_registers"));
}

TEST_CASE("positions that do not ascend give NaN in their row alone") {
  const Words out = run({R"(
    float sums[4] = {};
    mma_sparse<bf16, 0>(sums, {}, {}, t == 4 ? 0x44444440 : t == 9 ? 0x14444444 : 0x44444444);
    if (t % 4 == 0) out[t / 4] = as_bits(sums[0]), out[8 + t / 4] = as_bits(sums[2]);)"});
  for (int row = 0; row < 16; ++row) CHECK(std::isnan(as_float(out[row])) == (row == 1 || row == 10));
}

TEST_CASE("positions that do not ascend give the least integer in their row alone") {
  const Words out = run({R"(
    int sums[4] = {};
    mma_sparse<int8, 0>(sums, {}, {}, t == 6 ? 0x44444440 : t == 9 ? 0x14444444 : 0x44444444);
    if (t % 4 == 0) out[t / 4] = sums[0], out[8 + t / 4] = sums[2];)"});
  for (int row = 0; row < 16; ++row) CHECK(out[row] == (row == 1 || row == 10 ? 0x80000000 : 0));
}

TEST_CASE("a missing barrier shows") {
  const auto sees_poison = [](const char* body, int threads) {
    return std::ranges::count(run({.body = body, .threads = threads, .output_words = size_t(threads)}), poisoned) > 0;
  };
  CHECK(sees_poison("shared[t] = 1; out[t] = shared[t ^ 1];", 32));
  CHECK(sees_poison("shared[t] = 1; sync_warp(); out[t] = shared[t ^ 32];", 64));
}

TEST_CASE("the seed decides the order of blocks and warps") {
  const TinyKernel tiny{
      .body = "if (t % 32 == 0) out[++out[8]] = 2 * block + t / 32;", .threads = 64, .clusters = 4, .output_words = 9};
  CHECK(run(tiny, "H100", 1) == run(tiny, "H100", 1));
  std::set<uint32_t> first_warps;
  for (uint64_t seed = 1; seed <= 64; ++seed) first_warps.insert(run(tiny, "H100", seed)[0]);
  CHECK(first_warps.size() == 8);
}

TEST_CASE("lanes must meet at the same instruction") {
  CHECK_THAT(fault_of({"if (t < 16) sync_warp();\nelse shuffle(0, 0);"}),
             contains("diverged") && contains("sync_warp (body:1)") && contains("shuffle (body:2)"));
  CHECK_THAT(fault_of({"if (t < 16) sync_block();\nelse sync_block();"}), contains("diverged"));
  CHECK_THAT(fault_of({"if (t < 16) load_matrices(shared4);"}), contains("needs 32 lanes"));
}

TEST_CASE("a deadlock says where each warp waits") {
  CHECK(fault_of({.body = "if (t < 32) sync_block();\nelse sync_warps(1, 64);", .threads = 64}) ==
        "tiny: deadlock\n"
        "  block 0, warp 0, from lane 0, waits in sync_block (body:1)\n"
        "  block 0, warp 1, from lane 0, waits in sync_warps (body:2)");
}

TEST_CASE("threads that have exited hold up no barrier") {
  const TinyKernel tiny{
      .body = "if (block == 1 || t >= 40) return; sync_block(); arrive_at_cluster(); wait_for_cluster(); out[t] = 1;",
      .threads = 96,
      .cluster = 2,
      .clusters = 8,
      .output_words = 40};
  CHECK(run(tiny) == Words(40, 1));
}

TEST_CASE("a peer must have started, have made its barrier, and not have ended") {
  const auto in_pairs = [](const std::string& body) { return fault_of({.body = body, .cluster = 2, .clusters = 8}); };
  const std::string store = "send_to_peer((Vector<float, 2>*)shared, block % 2 ^ 1, {}, barriers);";
  const std::string sync = "arrive_at_cluster(); wait_for_cluster();";
  CHECK_THAT(in_pairs(store + sync), contains("may not have started"));
  CHECK_THAT(in_pairs("if (t == 0) initialize(barriers, 1);" + sync + store), contains("has ended"));
  CHECK_THAT(in_pairs(sync + "arrive_at_peer(barriers, 1);" + sync), contains("not initialised"));
  CHECK_THAT(in_pairs(sync + "arrive_at_peer(barriers, 2);"), contains("no rank 2"));
  CHECK_THAT(in_pairs("wait_for_cluster();"), contains("has not arrived"));
  CHECK_THAT(in_pairs("arrive_at_cluster(); arrive_at_cluster();"), contains("has not waited"));
}

TEST_CASE("instructions need their architecture") {
  CHECK_THAT(fault_of({"arrive_at_cluster();"}, "A100"), contains("needs sm_90 or later"));
  CHECK_THAT(fault_of({"initialize(barriers, 1);"}, "A100"), contains("needs sm_90 or later"));
  CHECK_THAT(fault_of({"commit_stores();"}, "A100"), contains("needs sm_90 or later"));
  CHECK_THAT(fault_of(with_ones("multiply();"), "B200"), contains("needs sm_90, not sm_100"));
}

TEST_CASE("a kernel that overlaps reads only weights until it has waited") {
  const auto overlapping = [](const std::string& body) { return fault_of({.body = body, .pdl = true}); };
  const std::string wait = "wait_for_previous_kernel();";
  CHECK_THAT(overlapping("shared[t] = in[t];" + wait), contains("a load in global memory comes before"));
  CHECK_THAT(overlapping("out[t] = 0;" + wait), contains("a store in global memory comes before"));
  CHECK_THAT(overlapping(""), contains("ends without wait_for_previous_kernel"));
  CHECK(overlapping("stream_weights(in); copy_async(shared4 + t, in, 16); commit_copies(); wait_for_copies<0>();" +
                    wait) == "no fault");

  TinyKernel early_store = with_boxes("tma_store(out_map, 0, 0, shared);");
  early_store.pdl = true;
  CHECK_THAT(fault_of(early_store), contains("a store in global memory comes before"));
}

}  // namespace nmgen::emulator
