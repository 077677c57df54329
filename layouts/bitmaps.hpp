// Unstructured weights, as dense atoms without their zeros: templates/layouts/bitmaps.cuh.
#pragma once

#include "layouts/atoms.hpp"
#include "layouts/bitmaps.cuh"

namespace nmgen {

class Bitmaps : public Atoms {
 public:
  explicit Bitmaps(const LinearSpec& spec);

  /// They can if each value has whole bytes, and one of them stands for zero everywhere.
  static bool can_hold(const WeightInfo& info);

  const Layout* unsqueezed() const override { return &dense_; }

 private:
  static kernels::BitmapLayout bitmaps_of(const WeightInfo& info);

  /// Of the table and the atoms, at the most.
  static int64_t room_of(const WeightInfo& info);

  void write_values(const PackedWeight& weight, std::span<std::byte> bytes) const override;
  std::vector<LayoutJob> value_jobs(const kernels::LayoutRows& rows, kernels::u8* to) const override;
  int64_t value_scratch_bytes() const override;
  void read_values(std::span<const std::byte> bytes, PackedWeight& weight) const override;

  /// The scales of groups come and go with the dense atoms.
  void add_slots(int /*row*/, int64_t /*first*/, std::vector<ScaleSlot>& /*slots*/) const override {}

  /// `scratch` starts with the dense layout.
  std::array<kernels::SqueezeAtoms, 4> squeezing(void* scratch, void* to) const;

  kernels::BitmapLayout bitmaps_;
  int64_t strips_;
  int64_t atoms_count_;  ///< In the table.
  Atoms dense_;
};

}  // namespace nmgen
