// The instructions of ptx/mma.cuh.
#include <cstring>

#include "tests/emulator/instructions/common.hpp"

namespace nmgen::emulator::instructions {

void mma(void* sums, const WeightFragment& a, const Words4& b, Site site) {
  Thread& thread = enter(a.sparse ? "mma_sparse" : "mma", site);
  if (a.type == Factor::fp8) check_target_has_fp8(thread);
  struct Operands {
    void* sums;
    const WeightFragment& a;
    const Words4& b;
  } own{sums, a, b};
  meet(thread, Lanes::all_aligned, own, [](const PerLane<Operands*>& lanes) {
    PerLane<WeightFragment> fragments;
    PerLane<void*> all_sums;
    WeightTile::Activations x;
    for (int lane = 0; lane < warp_size; ++lane) {
      fragments[lane] = lanes[lane]->a;
      all_sums[lane] = lanes[lane]->sums;
      for (int i = 0; i < 4; ++i) std::memcpy(&x[lane / 4][16 * i + lane % 4 * 4], &lanes[lane]->b.at[i], 4);
    }
    WeightTile(fragments).multiply(x, all_sums, 0);
  });
}

}  // namespace nmgen::emulator::instructions
