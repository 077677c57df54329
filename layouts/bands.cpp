#include "layouts/bands.hpp"

#include <fmt/core.h>

#include "formats/weight/sparsity.hpp"
#include "support/bytes.hpp"

namespace nmgen {
namespace {

/// The dense matrix that the values make.
WeightInfo condensed(WeightInfo info) {
  info.k = info.values_per_row();
  info.pattern = {};
  return info;
}

}  // namespace

kernels::BandLayout Bands::bands_of(const LinearSpec& spec) {
  const WeightInfo& info = spec.weight;
  const Pattern& pattern = info.pattern;
  const kernels::AtomLayout atoms = atoms_of(condensed(info));
  const int piece_columns = 16 / spec.operand_bytes();
  const int entry_columns = pattern.grain_columns % piece_columns == 0 ? piece_columns : 1;
  return {.rows = pattern.grain_rows,
          .keep = pattern.keep,
          .group = pattern.group,
          .grain_columns = pattern.grain_columns,
          .k = static_cast<int>(info.k),
          .entry_columns = entry_columns,
          .entries = atoms.steps() * (atoms.columns() / entry_columns),
          .bands = static_cast<int>(info.bands()),
          .first_byte = atoms.atom_offset(ceil_div(info.n, strip_rows), 0)};
}

Bands::Bands(const LinearSpec& spec, const kernels::BandLayout& bands)
    : Atoms(spec, condensed(spec.weight), bands.entry_offset(bands.bands, 0) - bands.first_byte), bands_(bands) {
  Decoder banded = *decoder(Access::tensor);
  banded.headers.emplace_back("linear/bands/band_x.cuh");
  banded.type = fmt::format(
      "BandWeights<{},\n      BandLayout{{.rows = {}, .keep = {}, .group = {}, .grain_columns = {},\n"
      "      .k = k, .entry_columns = {}, .entries = {}, .bands = {}, .first_byte = {}}}>",
      banded.type, bands.rows, bands.keep, bands.group, bands.grain_columns, bands.entry_columns, bands.entries,
      bands.bands, bands.first_byte);
  banded.step.x_form = bands.entry_columns == 1 ? XForm::transposed : XForm::rows;
  banded.step.band_rows = bands.rows;
  banded.step.gathers_x = bands.grain_columns % banded.step.columns != 0;
  give(Access::scalar, banded);
  give(Access::tensor, banded);
  banded.headers.emplace_back("linear/gradient/scattered_bands.cuh");
  give(Access::scattered, {banded.headers, fmt::format("ScatteredBands<{}>", banded.type)});
}

void Bands::write_values(const PackedWeight& weight, std::span<std::byte> bytes) const {
  Atoms::write_values(weight, bytes);
  ColumnReader reader(weight);
  for (int band = 0; band < bands_.bands; ++band) {
    const std::span<const int64_t> columns = reader.columns(int64_t{band} * bands_.rows);
    for (int entry = 0; entry < bands_.entries; ++entry) {
      const int64_t first = int64_t{entry} * bands_.entry_columns;
      const auto column = static_cast<int32_t>(first < std::ssize(columns) ? columns[first] : bands_.k);
      store(&bytes[bands_.entry_offset(band, 0)], entry, column);
    }
  }
}

std::vector<LayoutJob> Bands::value_jobs(const kernels::LayoutRows& rows, kernels::u8* to) const {
  std::vector<LayoutJob> jobs = Atoms::value_jobs(rows, to);
  jobs.emplace_back(kernels::WriteBandEntries{int64_t{bands_.bands} * bands_.entries, rows.weight, bands_, to});
  return jobs;
}

void Bands::read_values(std::span<const std::byte> bytes, PackedWeight& weight) const {
  Atoms::read_values(bytes, weight);
  const WeightInfo& info = weight.info;
  const int grain_entries = bands_.grain_columns / bands_.entry_columns;
  std::vector<std::byte> positions(bands_.bands * info.metadata_row_bytes());
  for (int band = 0; band < bands_.bands; ++band) {
    std::vector<KeptBlocks> groups(info.groups_per_row());
    for (int64_t kept = 0; kept < std::ssize(groups) * bands_.keep; ++kept) {
      const auto column = load<int32_t>(&bytes[bands_.entry_offset(band, 0)], kept * grain_entries);
      groups[kept / bands_.keep] |= KeptBlocks{1} << column / bands_.grain_columns % bands_.group;
    }
    write_metadata(info.pattern, groups, positions.data() + band * info.metadata_row_bytes());
  }
  weight.metadata = SharedBytes::own(std::move(positions));
}

}  // namespace nmgen
