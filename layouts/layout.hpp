// How a weight lies in device memory, and how kernels read it there.
//
// A layout follows from the layer alone, and never from a batch or a tiling, so one copy on the device serves every
// kernel. Its arithmetic is in a header of templates/layouts/, which the kernels include too.
//
// A layout may hold a weight under a looser pattern than its own (formats/weight/loosening.hpp). The weight's own
// positions then come last, as the packed format has them. No kernel reads them.
//
//   | values | scales and tables | positions | any wide rows: layouts/wide_rows.hpp |
#pragma once

#include <array>
#include <memory>
#include <optional>
#include <variant>
#include <vector>

#include "compress/laying_out.cuh"
#include "compress/loosening.cuh"
#include "compress/squeezing.cuh"
#include "formats/weight/linear_spec.hpp"
#include "layouts/atoms.cuh"
#include "layouts/records.cuh"
#include "layouts/scales.cuh"
#include "layouts/wide_rows.hpp"

namespace nmgen {

/// What a family wants of a weight. The first three have concepts in templates/linear/decoders.cuh.
enum class Access {
  scalar,      ///< One weight at a time, which every layout gives.
  gather,      ///< A row's kept values and their positions, for the CUDA cores.
  tensor,      ///< Fragments for the tensor cores.
  scattered,   ///< A row's kept weights in a tile, for the input's gradient: templates/linear/gradient/scattered.cuh.
  transposed,  ///< In its place, fragments of Wᵀ: templates/linear/gradient/transposed_atoms.cuh.
  unstaged,    ///< As `tensor`, but only for `mma`, and with x in the caller's order though the layout has another.
};

/// How the tensor cores want x: in aligned rows, or as `spread_x` or `transpose_x` leaves it.
enum class XForm { rows, spread, transposed };

/// One step of k on the tensor cores: an atom for each strip of 16 rows, and a few tiles of x, each 128 bytes of every
/// token.
struct TensorStep {
  static constexpr int rows = kernels::AtomLayout::rows;
  static constexpr int x_tile_bytes = kernels::AtomLayout::x_tile_bytes;

  int steps;
  int columns;     ///< Of the weight.
  int atom_bytes;  ///< The room for one.
  int x_tiles;
  int k_blocks;  ///< Each is decoded and multiplied at once.
  int operand_bytes;
  int64_t x_columns;  ///< In all the steps' x, as it is staged.
  int products;       ///< Instructions for each atom.

  XForm x_form = XForm::rows;
  int band_rows = 0;       ///< If not zero, only this many rows meet the same x.
  bool gathers_x = false;  ///< A step's columns of x are not adjacent.

  int mean_atom_bytes = 0;  ///< If not zero, atoms differ in length: templates/linear/ragged_atoms.cuh.

  // What an atom asks of a warp.
  int atom_registers = 0;
  int expanded_registers = 0;  ///< For one k-block. Zero if the values are operands as they lie.
  double expansion_instructions = 0;
  double expansion_loads = 0;  ///< Cycles of shared memory.

  bool is_ragged() const { return mean_atom_bytes > 0; }
  int read_atom_bytes() const { return is_ragged() ? mean_atom_bytes : atom_bytes; }
  bool is_expanded() const { return expanded_registers > 0; }

  /// For four warps' atoms. Records spread their work over more of the pipes than codes do.
  double expansion_cycles() const { return (expansion_loads > 0 ? 1.2 : 2.45) * expansion_instructions; }

  bool shares_x(int tile_rows) const { return band_rows % tile_rows == 0; }

  /// Transposed x is copied in pieces of 16 bytes.
  int x_bytes(int tokens) const {
    const int piece_tokens = x_form == XForm::transposed ? 16 / operand_bytes : 1;
    return static_cast<int>(round_up(tokens, piece_tokens)) * x_tiles * x_tile_bytes;
  }
};

/// The template that gives one kind of access, and what a family's cost model needs to know of it.
struct Decoder {
  std::vector<std::string> headers;
  std::string type;  ///< It may name `k` and `Value`.

  TensorStep step = {};                ///< For `tensor` and `transposed`, and for `spread_x` its records too.
  kernels::RecordLayout records = {};  ///< For `gather`.
  int slice_instructions = 0;          ///< For `transposed`: those that it takes for 16 rows by 32 columns.
};

/// A kernel's part in writing a layout on the device.
using LayoutJob =
    std::variant<kernels::WriteAtoms, kernels::WriteRecords, kernels::WriteBandEntries, kernels::WriteScales,
                 kernels::NormaliseScales, kernels::LoosenRuns, kernels::SqueezeAtoms>;

class Layout {
 public:
  /// The only place that chooses. Throws unless `spec` is valid.
  static std::shared_ptr<const Layout> of(const LinearSpec& spec);

  virtual ~Layout() = default;

  /// The layer as kernels see it, which has no tall grains if a gate's rows break them up.
  const LinearSpec& spec() const { return layer_; }

  /// The one that it holds the weight under.
  const Pattern& held_pattern() const { return spec_.weight.pattern; }

  /// The layer that has that pattern as its own, if it runs the same kernels. Otherwise `spec()`, less those options of
  /// its quant that hardly change which tiling is fastest.
  LinearSpec twin() const;

  /// They follow the values.
  const kernels::ScaleLayout& scales() const { return scales_; }
  int64_t bytes() const { return wide_rows_ ? wide_rows_->end_offset() : scales_.end_offset() + positions_bytes(); }

  /// Null unless the quant has them. The decoders give only the whole codes.
  const WideRowsLayout* wide_rows() const { return wide_rows_ ? &*wide_rows_ : nullptr; }

  /// Whether it is the `low()` of those.
  bool holds_low_codes() const { return holds_low_codes_; }

  /// For bitmaps, the same layer's layout with its zeros. Otherwise null.
  virtual const Layout* unsqueezed() const { return nullptr; }

  /// Whether the weight's own positions follow, from the end of the scales.
  bool keeps_positions() const;

  /// Whether its columns are in another order than those of x. The table for that is among the scales.
  bool permutes_columns() const { return spec_.weight.permuted || sorts_groups_; }

  /// Whether that order is just each eight columns evens first.
  bool takes_only_evens_first() const { return permutes_columns() && !layer_.weight.permuted && !sorts_groups_; }

  /// Null if it does not give that access.
  const Decoder* decoder(Access access) const {
    const std::optional<Decoder>& found = decoders_[static_cast<int>(access)];
    return found ? &*found : nullptr;
  }

  std::vector<std::byte> write(const PackedWeight& weight) const;

  /// The last of the scales' bytes, which need only the parts that all rows share: the scale of x, and the column
  /// table.
  std::vector<std::byte> tables(const PackedWeight& weight) const;

  /// What writes the others on a device, but for any positions or wide rows. `to` holds zeros and the tables, and the
  /// rows' `scratch_bytes` hold zeros.
  std::vector<LayoutJob> jobs(kernels::LayoutRows rows, kernels::u8* to) const;
  int64_t scratch_bytes() const;

  /// `info` is that of the weight that was written.
  PackedWeight read(std::span<const std::byte> bytes, const WeightInfo& info) const;

 protected:
  /// A place that holds one of a row's scales or zero points.
  struct ScaleSlot {
    SharedBytes PackedWeight::*part;
    int64_t index;  ///< In that part.
    int64_t offset;
    const NumberFormat* format;  ///< It may be wider than the part's.
    float added = 0;
  };

  /// What a layout tells its base, which puts all other scales after the values.
  struct Extent {
    int64_t rows;  ///< With the padding.
    int64_t bytes;
    bool holds_groups = false;  ///< The groups' scales and zero points lie among the values, in `add_slots`.
    std::optional<kernels::AtomLayout> normalised = {};  ///< The atoms, if their scales are.
  };

  Layout(const LinearSpec& spec, const Extent& extent);

  /// The bytes start as zeros.
  virtual void write_values(const PackedWeight& weight, std::span<std::byte> bytes) const = 0;

  /// The same on a device, with the scales of `add_slots`.
  virtual std::vector<LayoutJob> value_jobs(const kernels::LayoutRows& rows, kernels::u8* to) const = 0;
  virtual int64_t value_scratch_bytes() const { return 0; }

  /// Sets the values and positions of `weight`, which has all its other parts.
  virtual void read_values(std::span<const std::byte> bytes, PackedWeight& weight) const = 0;

  /// `first` is the index of the row's first group in the weight's parts.
  virtual void add_slots(int /*row*/, int64_t /*first*/, std::vector<ScaleSlot>& /*slots*/) const {}

  /// `type` may name the `Scaling` that `scaling_type` gives.
  void give(Access access, Decoder decoder);
  std::string scaling_type() const;

  int64_t source_row(int64_t row) const { return kernels::source_row(row, spec_.weight.n, spec_.gated); }

  /// The weight's column that each of the layout's holds, if it sorts them to keep each group together. Else empty.
  std::vector<int32_t> sorted_columns(const PackedWeight& weight) const;

  LinearSpec spec_;  ///< With the pattern that it holds the weight under.

 private:
  /// For a weight with no wide rows.
  static std::shared_ptr<Layout> chosen_for(const LinearSpec& spec);

  bool loosens() const { return spec_.weight.pattern != layer_.weight.pattern; }
  int64_t positions_bytes() const;
  int64_t loosened_bytes() const;

  // These take and give a weight of `spec_`.
  std::vector<std::byte> write_held(const PackedWeight& weight) const;
  std::vector<std::byte> held_tables(const PackedWeight& weight) const;
  PackedWeight read_held(std::span<const std::byte> bytes, const WeightInfo& info) const;

  template <class Visit>
  void for_each_slot(Visit visit) const;

  kernels::NormaliseScales normaliser(void* bytes) const;

  LinearSpec layer_;
  bool sorts_groups_;
  std::optional<kernels::AtomLayout> normalised_;
  kernels::ScaleLayout scales_;
  std::array<std::optional<Decoder>, 6> decoders_;
  std::optional<WideRowsLayout> wide_rows_;
  bool holds_low_codes_ = false;
};

}  // namespace nmgen
