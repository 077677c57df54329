// Tall grains, as atoms of the kept columns alone and a table of which those are: templates/layouts/bands.cuh.
#pragma once

#include "layouts/atoms.hpp"
#include "layouts/bands.cuh"

namespace nmgen {

class Bands : public Atoms {
 public:
  explicit Bands(const LinearSpec& spec) : Bands(spec, bands_of(spec)) {}

 private:
  Bands(const LinearSpec& spec, const kernels::BandLayout& bands);

  static kernels::BandLayout bands_of(const LinearSpec& spec);

  void write_values(const PackedWeight& weight, std::span<std::byte> bytes) const override;
  std::vector<LayoutJob> value_jobs(const kernels::LayoutRows& rows, kernels::u8* to) const override;
  void read_values(std::span<const std::byte> bytes, PackedWeight& weight) const override;

  kernels::BandLayout bands_;
};

}  // namespace nmgen
