#include "generator/linear/band_packing.hpp"

#include "formats/numbers/codecs.hpp"
#include "formats/weight/sparsity.hpp"
#include "generator/linear/weight_layout.hpp"

namespace nmgen {

void write_band_table(const PackedWeight& weight, std::span<std::byte> layout) {
  const kernels::BandLayout bands = band_layout(weight.info);
  ColumnReader reader(weight);
  for (int band = 0; band < bands.bands; ++band) {
    const std::span<const int64_t> columns = reader.columns(int64_t{band} * bands.rows);
    for (int entry = 0; entry < bands.entries; ++entry) {
      const int64_t first = int64_t{entry} * bands.entry_columns;
      const auto column = static_cast<int32_t>(first < std::ssize(columns) ? columns[first] : bands.k);
      store(&layout[bands.entry_offset(band, 0)], entry, column);
    }
  }
}

SharedBytes read_band_table(std::span<const std::byte> layout, const WeightInfo& info) {
  const kernels::BandLayout bands = band_layout(info);
  const int grain_entries = bands.grain_columns / bands.entry_columns;
  std::vector<std::byte> positions(bands.bands * info.position_row_bytes());
  for (int band = 0; band < bands.bands; ++band) {
    std::vector<GrainMask> groups(info.groups_per_row());
    for (int64_t kept = 0; kept < std::ssize(groups) * bands.keep; ++kept) {
      const auto column = load<int32_t>(&layout[bands.entry_offset(band, 0)], kept * grain_entries);
      groups[kept / bands.keep] |= GrainMask{1} << column / bands.grain_columns % bands.group;
    }
    write_positions(info.pattern, groups, positions.data() + band * info.position_row_bytes());
  }
  return SharedBytes::own(std::move(positions));
}

}  // namespace nmgen
