#include "layouts/bitmaps.hpp"

#include <algorithm>

#include <fmt/core.h>

#include "formats/weight/loosening.hpp"
#include "formats/weight/unstructured.hpp"
#include "support/bytes.hpp"
#include "support/errors.hpp"
#include "support/parallel.hpp"

namespace nmgen {
namespace {

using kernels::BitmapLayout;
using kernels::SqueezeAtoms;

constexpr int piece_bytes = BitmapLayout::piece_bytes;
constexpr int slab_strips = BitmapLayout::slab_strips;

WeightInfo with_its_zeros(WeightInfo info) {
  info.pattern = {};
  return info;
}

LinearSpec with_its_zeros(LinearSpec spec) {
  spec.weight = with_its_zeros(spec.weight);
  return spec;
}

int64_t table_bytes(int64_t atoms) { return round_up(4 * (atoms + 1), piece_bytes); }

/// The instructions are counted in the SASS of `decode`, for each mask. The loads are its shuffles, and those of
/// values, of which a third take two turns at the banks.
TensorStep squeezed_step(TensorStep step, const BitmapLayout& layout, double density) {
  const bool is_wide = layout.value_bytes() == 2;
  step.atom_bytes = layout.slot_bytes();
  step.mean_atom_bytes = layout.values_offset() + static_cast<int>(density * layout.dense.value_bytes());
  step.atom_registers = 12 * layout.masks();
  step.expanded_registers = 16;
  step.expansion_instructions += layout.masks() * (is_wide ? 150.0 : 100.0);
  step.expansion_loads = layout.masks() * (is_wide ? 45.0 : 29.0);
  return step;
}

/// Masks that name more values than the atom has get others, from within it.
template <class Value>
void unsqueeze(const BitmapLayout layout, std::span<const std::byte> atom, std::byte* dense) {
  constexpr int per_word = 4 / sizeof(Value);
  std::ranges::copy(atom.subspan(layout.scales_offset(), layout.scale_bytes()), dense + layout.dense.value_bytes());
  const int64_t last = std::ssize(atom) / int64_t{sizeof(Value)} - 1;
  int64_t next = layout.values_offset() / int64_t{sizeof(Value)};
  layout.for_each_word([&](int lane, int word) {
    const auto mask = load<uint32_t>(&atom[layout.mask_offset(lane, word * per_word / 32)], 0);
    std::byte* to = dense + layout.dense_offset(lane, word);
    for (int i = 0; i < per_word; ++i) {
      const uint32_t is_kept = mask >> BitmapLayout::bit_of((word * per_word + i) & 31) & 1;
      const uint32_t value = load<Value>(atom.data(), std::min(next, last));
      store(to, i, static_cast<Value>(layout.zero ^ ((layout.zero ^ value) & -is_kept)));
      next += is_kept;
    }
  });
}

}  // namespace

bool Bitmaps::can_hold(const WeightInfo& info) {
  const Quant& quant = info.quant;
  const bool fits_table = info.dense_bytes() < int64_t{piece_bytes} << 30;
  return info.value_bits() % 8 == 0 && !quant.has_two_levels() && !quant.zero_points && !quant.group_ids && fits_table;
}

BitmapLayout Bitmaps::bitmaps_of(const WeightInfo& info) {
  const kernels::AtomLayout dense = atoms_of(with_its_zeros(info));
  return {dense, dense.is_coded() && info.quant.weights->is_integer ? 0x80U : 0};
}

int64_t Bitmaps::room_of(const WeightInfo& info) {
  const BitmapLayout layout = bitmaps_of(info);
  const int64_t rows = round_up(info.n, strip_rows);
  const int64_t atoms = rows / strip_rows * layout.dense.steps();
  // The rows that pad the last strip are bytes of 0, which need not stand for zero.
  const int64_t values = info.n * room_per_row(info) + (rows - info.n) * round_up(info.k, layout.dense.columns());
  const int64_t atom_bytes = atoms * (layout.values_offset() + piece_bytes - 1) + values * layout.value_bytes();
  const int64_t slab_steps = ceil_div(rows / strip_rows, slab_strips) * layout.dense.steps();
  return table_bytes(slab_steps * slab_strips) + (slab_steps + 1) * piece_bytes + round_up(atom_bytes, piece_bytes) +
         BitmapLayout::margin_bytes;
}

Bitmaps::Bitmaps(const LinearSpec& spec)
    : Atoms(spec, with_its_zeros(spec.weight),
            room_of(spec.weight) - bitmaps_of(spec.weight).dense.atom_offset(ceil_div(spec.weight.n, strip_rows), 0)),
      bitmaps_(bitmaps_of(spec.weight)),
      strips_(ceil_div(spec.weight.n, strip_rows)),
      atoms_count_(round_up(strips_, slab_strips) * bitmaps_.dense.steps()),
      dense_(with_its_zeros(spec)) {
  Decoder squeezed = *decoder(Access::tensor);
  std::erase(squeezed.headers, "ptx/wgmma_8bit.cuh");
  squeezed.headers.emplace_back("linear/bitmaps/bitmap_weights.cuh");
  squeezed.type = fmt::format("BitmapWeights<{}, {}>", squeezed.type, bitmaps_.zero);
  squeezed.step = squeezed_step(squeezed.step, bitmaps_, 1 - spec.weight.pattern.zeros_percent / 100.0);
  give(Access::scalar, squeezed);
  give(Access::tensor, squeezed);
  squeezed.headers.emplace_back("linear/gradient/scattered_bitmaps.cuh");
  give(Access::scattered, {squeezed.headers, fmt::format("ScatteredBitmaps<{}>", squeezed.type)});
}

int64_t Bitmaps::value_scratch_bytes() const { return dense_.bytes() + 4 * (atoms_count_ + strips_); }

std::array<SqueezeAtoms, 4> Bitmaps::squeezing(void* scratch, void* to) const {
  using enum SqueezeAtoms::Pass;
  auto* dense = static_cast<kernels::u8*>(scratch);
  const auto job = [&](int64_t count, SqueezeAtoms::Pass pass) {
    return SqueezeAtoms{count,
                        pass,
                        bitmaps_,
                        static_cast<int>(strips_),
                        static_cast<uint32_t>(table_bytes(atoms_count_) / piece_bytes + 1),
                        static_cast<uint32_t>((scales().first_byte - BitmapLayout::margin_bytes) / piece_bytes),
                        dense,
                        reinterpret_cast<kernels::u32*>(dense + dense_.bytes()),
                        static_cast<kernels::u8*>(to)};
  };
  const int64_t slabs = ceil_div(strips_, slab_strips);
  return {job(atoms_count_, measure_atoms), job(slabs, measure_slabs), job(slabs, write_table),
          job(atoms_count_, write_atoms)};
}

void Bitmaps::write_values(const PackedWeight& weight, std::span<std::byte> bytes) const {
  std::vector<std::byte> scratch = dense_.write(loosened(weight, {}));
  scratch.resize(value_scratch_bytes());
  const auto jobs = squeezing(scratch.data(), bytes.data());
  for (const SqueezeAtoms& job : jobs) {
    parallel_runs(job.count, 128, [&](int64_t first, int64_t end) {
      for (int64_t index = first; index < end; ++index) job(index);
    });
  }
  if (load<uint32_t>(bytes.data(), atoms_count_) > jobs.back().end_piece)
    fail("the weight has too few zeros for {}", spec_.weight.pattern.text());
}

std::vector<LayoutJob> Bitmaps::value_jobs(const kernels::LayoutRows& rows, kernels::u8* to) const {
  std::vector<LayoutJob> jobs = Atoms::value_jobs(rows, rows.scratch);
  for (const SqueezeAtoms& job : squeezing(rows.scratch, to)) jobs.emplace_back(job);
  return jobs;
}

void Bitmaps::read_values(std::span<const std::byte> bytes, PackedWeight& weight) const {
  std::vector<std::byte> dense(dense_.bytes());
  std::ranges::copy(bytes.subspan(scales().first_byte, dense_.bytes() - dense_.scales().first_byte),
                    dense.begin() + dense_.scales().first_byte);
  const int steps = bitmaps_.dense.steps();
  parallel_runs(strips_ * steps, 128, [&](int64_t first, int64_t end) {
    for (int64_t in_dense = first; in_dense < end; ++in_dense) {
      const int atom = bitmaps_.atom_index(in_dense / steps, static_cast<int>(in_dense % steps));
      const auto start_of = [&](int64_t index) { return int64_t{load<uint32_t>(bytes.data(), index)} * piece_bytes; };
      const int64_t size = start_of(atom + 1) - start_of(atom);
      if (size < bitmaps_.values_offset() || start_of(atom + 1) > scales().first_byte)
        fail("the layer's buffer is damaged: its table of atoms is not valid");
      (bitmaps_.value_bytes() == 1 ? unsqueeze<uint8_t>
                                   : unsqueeze<uint16_t>)(bitmaps_, bytes.subspan(start_of(atom), size),
                                                          &dense[in_dense * bitmaps_.dense.atom_bytes()]);
    }
  });
  const WeightInfo info = weight.info;
  weight = dense_.read(dense, with_its_zeros(info));
  weight.info = info;
}

}  // namespace nmgen
