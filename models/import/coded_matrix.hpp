// A weight that its checkpoint has quantised already. Its codes, scales and zero points carry over exactly.
#pragma once

#include "compress/pruning.hpp"
#include "models/import/model_tensor.hpp"

namespace nmgen {

/// What every form of checkpoint comes down to.
struct StoredCodes {
  std::string name;  ///< Of the dense tensor.
  Shape shape;
  Quant quant;     ///< As stored, so a group may have any size. `zero_points` and `group_ids` are ignored.
  ReadRows codes;  ///< A byte each. Integers are sign-extended.

  /// For a row of the weight and one of its groups. Zero points are signed, and may be left empty.
  std::function<float(int64_t row, int64_t group)> scale;
  std::function<int64_t(int64_t row, int64_t group)> zero_point;

  std::vector<int64_t> group_ids;  ///< Each column's group, or empty.
  std::optional<float> input_scale;
};

/// Works on runs of rows, from any thread, so that the matrix is never whole in memory.
class CodedMatrix {
 public:
  /// `dtype` is the layer's. Throws if no quant holds the weight.
  CodedMatrix(StoredCodes stored, DType dtype);

  /// Its pattern is dense.
  const WeightInfo& info() const { return info_; }

  /// The weight's quant with the activations of `asked`. Throws if `asked` has other codes or scales.
  Quant quant_like(const std::string& asked) const;

  void decode(int64_t first, int64_t end, DType dtype, std::byte* out) const;

  /// Rows of bf16 that are zero where the weight is, which is far quicker than decoding.
  SharedBytes non_zeros(int64_t first, int64_t end) const;

  /// The rows as a weight of their own, with the pattern and quant of `target`, which they must fit after any pruning.
  /// `input_scale` replaces the stored one. Pruning sets `loss`.
  PackedWeight pack(int64_t first, int64_t end, const WeightInfo& target, const Pattern& prune_to,
                    std::optional<float> input_scale, PruneLoss& loss) const;

 private:
  /// Codes of consecutive rows.
  struct Rows {
    int64_t first;
    int64_t end;
    std::vector<int8_t> codes;
  };

  Rows read_rows(int64_t first, int64_t end) const;
  void read_scalings(int64_t row, std::vector<Scaling>& scalings) const;
  template <class Work>
  void for_each_code(const Rows& rows, Work work) const;
  void decode(const Rows& rows, DType dtype, std::byte* out) const;
  std::vector<std::byte> non_zeros(const Rows& rows) const;
  PruneLoss prune(Rows& rows, const Pattern& pattern) const;
  void add_codes(const Rows& rows, PackedWeight& weight) const;
  void add_scales(const Rows& rows, PackedWeight& weight) const;

  StoredCodes stored_;
  WeightInfo info_;
  SharedBytes group_ids_;
  std::array<float, 256> numbers_;  ///< That each byte of the codes is.
};

}  // namespace nmgen
