// The forms that leave plain values: masks, which pruning leaves while a model trains, and bitmasks.
#include "formats/numbers/codecs.hpp"
#include "models/import/forms.hpp"
#include "support/errors.hpp"

namespace nmgen {
namespace {

struct MaskForm {
  std::string_view name;
  std::string_view tensor;  ///< This and the next three follow the layer's name.
  std::string_view values;
  std::string_view mask;
  std::string_view spare = {};  ///< What was pruned away, for training to bring back.
};

constexpr auto mask_forms = std::to_array<MaskForm>({
    {"torch.nn.utils.prune", "weight", "weight_orig", "weight_mask"},
    {"torch.nn.utils.prune", "bias", "bias_orig", "bias_mask"},
    {"torch.ao.pruning", "weight", "parametrizations.weight.original", "parametrizations.weight.0.mask"},
    {"apex", "weight", "weight", "__weight_mma_mask", "__weight_mma_pruned_p"},
});

/// The element type of BOOL and U8.
struct Flag {
  using Bits = uint8_t;
  static float to_float(Bits bits) { return bits; }
};

template <class Bits, class MaskElement>
ReadRows masked_rows(const Tensor& values, const Tensor& mask) {
  const int64_t row_length = values.shape.size() == 2 ? values.shape[1] : values.bytes.size() / sizeof(Bits);
  return [&values, &mask, row_length](int64_t first, int64_t end, std::byte* out) {
    const std::byte* kept = values.bytes.data();
    const std::byte* factors = mask.bytes.data();
    for (int64_t start = first * row_length, i = start; i < end * row_length; ++i) {
      const float factor = load_float<MaskElement>(factors, i);
      if (factor != factor * factor || factor > 1) {
        fail("{}: element {} is {}, but a mask holds only 0 and 1", mask.name, i, factor);
      }
      store(out, i - start, static_cast<Bits>(load<Bits>(kept, i) * static_cast<Bits>(factor)));
    }
  };
}

ReadRows masked_rows(const Tensor& values, const Tensor& mask) {
  expect(values, {"F32", "F16", "BF16"}, values.shape);
  expect(mask, {"F32", "F16", "BF16", "BOOL", "U8"}, values.shape);
  return with_element(*values.dtype(), [&]<class Element>(Element) {
    using Bits = typename Element::Bits;
    if (!mask.dtype()) return masked_rows<Bits, Flag>(values, mask);
    return with_element(*mask.dtype(), [&]<class Mask>(Mask) { return masked_rows<Bits, Mask>(values, mask); });
  });
}

/// compressed-tensors' sparse-bitmask and sparse-24-bitmask: the kept values, and a bit for each place.
struct Bitmask {
  const Tensor& values;
  const Tensor& bits;  ///< Each row starts a byte, lowest bit first.
  int64_t columns;
  int64_t value_bytes;

  int64_t value_count() const { return std::ssize(values.bytes) / value_bytes; }

  /// Expands rows whose values are those from `next` to `stop`.
  template <class Bits>
  void expand(int64_t first, int64_t end, int64_t next, int64_t stop, std::byte* out) const {
    const auto fail_on_count = [&] {
      fail("{}: rows {} to {} mark another number of values than {} has for them", bits.name, first, end - 1,
           values.name);
    };
    if (next < 0 || next > stop || stop > value_count()) fail_on_count();
    const int64_t row_bytes = ceil_div(columns, 8);
    const std::byte* kept = values.bytes.data();
    std::fill_n(out, (end - first) * columns * sizeof(Bits), std::byte{0});
    for (int64_t row = first; row < end; ++row, out += columns * sizeof(Bits)) {
      for (int64_t column = 0; column < columns; column += 64) {
        const int64_t count = std::min<int64_t>(64, columns - column);
        uint64_t word = 0;
        std::memcpy(&word, bits.bytes.data() + row * row_bytes + column / 8, ceil_div(count, 8));
        for (word &= low_bits(count); word != 0; word &= word - 1) {
          if (next == stop) fail_on_count();
          store(out, column + std::countr_zero(word), load<Bits>(kept, next++));
        }
      }
    }
    if (next != stop) fail_on_count();
  }

  void expand(int64_t first, int64_t end, int64_t next, int64_t stop, std::byte* out) const {
    if (value_bytes == 1) return expand<uint8_t>(first, end, next, stop, out);
    if (value_bytes == 2) return expand<uint16_t>(first, end, next, stop, out);
    expand<uint32_t>(first, end, next, stop, out);
  }
};

ReadRows expanded_rows(const Bitmask& bitmask, const std::vector<int64_t>& shape, const Tensor* row_offsets) {
  if (shape.size() != 2) {
    return [bitmask](int64_t /*first*/, int64_t /*end*/, std::byte* out) {
      const int64_t rows = std::ssize(bitmask.bits.bytes) / ceil_div(bitmask.columns, 8);
      bitmask.expand(0, rows, 0, bitmask.value_count(), out);
    };
  }
  const int64_t rows = shape[0];
  std::function<int64_t(int64_t)> offset = [half = bitmask.columns / 2](int64_t row) { return row * half; };
  if (row_offsets != nullptr) {
    expect(*row_offsets, {"I64", "I32"}, {rows});
    offset = integer_reader(*row_offsets);
  }
  return [=](int64_t first, int64_t end, std::byte* out) {
    bitmask.expand(first, end, offset(first), end == rows ? bitmask.value_count() : offset(end), out);
  };
}

void join_bitmask(Parts& parts, const std::string& name) {
  const Tensor& values = parts.take(".compressed");
  const Tensor& bits = parts.take(".bitmask");
  const Tensor& sizes = parts.take(".shape");
  const Tensor* row_offsets = parts.take_if_present(".row_offsets");
  ModelTensor tensor{{name, values.type, integers_of(sizes, max_tensor_dimensions)}};
  if (tensor.shape.empty() || std::ranges::min(tensor.shape) < 1) fail("tensor {} holds no shape", sizes.name);
  tensor.size_in_bytes();  // Refuses sizes that would overflow below.

  std::vector<int64_t> bits_shape = tensor.shape;
  bits_shape.back() = ceil_div(bits_shape.back(), 8);
  expect(bits, {"U8"}, bits_shape);
  expect(values, {"F32", "F16", "BF16", "I8", "F8_E4M3"}, values.shape);
  const Bitmask bitmask{values, bits, tensor.shape.back(), TensorInfo{"", values.type, {}}.size_in_bytes()};
  tensor.decode = expanded_rows(bitmask, tensor.shape, row_offsets);
  parts.join(std::move(tensor), row_offsets == nullptr ? "sparse-24-bitmask" : "sparse-bitmask");
}

}  // namespace

void join_masks(ModelTensors& tensors) {
  for (const MaskForm& form : mask_forms) {
    for (const std::string& prefix : prefixes_of(tensors, form.mask)) {
      if (!tensors.contains(prefix + std::string(form.values))) continue;
      Parts parts(tensors, prefix);
      const Tensor& values = parts.take(form.values);
      const Tensor& mask = parts.take(form.mask);
      if (!form.spare.empty()) parts.take_if_present(form.spare);
      ModelTensor tensor{{prefix + std::string(form.tensor), values.type, values.shape}};
      tensor.decode = masked_rows(values, mask);
      parts.join(std::move(tensor), form.name);
    }
  }
}

void join_bitmasks(ModelTensors& tensors) {
  // Up to 0.8.1, any tensor was compressed under its own name. Since then only weights are, under their layer's.
  const bool has_own_names = !prefixes_of(tensors, ".weight.bitmask").empty();
  for (const std::string& prefix : prefixes_of(tensors, ".bitmask")) {
    Parts parts(tensors, prefix);
    join_bitmask(parts, has_own_names ? prefix : prefix + ".weight");
  }
}

}  // namespace nmgen
