// GPTQ and AWQ. Both keep unsigned codes as [k, n], and scales and zero points as [groups, n]. GPTQ fills a word along
// k, and AWQ along n.
#include "models/import/forms.hpp"
#include "support/errors.hpp"

namespace nmgen {
namespace {

/// Reads the scales and the group ids of a layer whose shape and type are known.
void read_tables(Parts& parts, const Tensor& scales, const Tensor& zeros, const QuantConfig& config,
                 StoredCodes& stored) {
  const auto [n, k] = stored.shape;
  const int64_t groups = scales.shape[0];
  stored.group_ids = take_group_ids(parts, ".g_idx", k);
  set_groups(stored, groups, config);
  stored.scale = [read = float_reader(scales), n = n](int64_t row, int64_t group) { return read(group * n + row); };
  stored.quant.scale_format = format_of(*scales.dtype());
  expect(zeros, {"I32"}, {groups, ceil_div(n, 32 / stored.quant.weights->bits)});
}

/// Some columns of a matrix of words, each as a row.
class TransposedWords {
 public:
  TransposedWords(const Tensor& matrix, int64_t first, int64_t end)
      : first_(first), stride_(matrix.shape[0] + padding), words_((end - first) * stride_) {
    for (int64_t row = 0; row < matrix.shape[0]; ++row) {
      const std::byte* source = matrix.bytes.data() + row * matrix.shape[1] * sizeof(uint32_t);
      for (int64_t i = first; i < end; ++i) words_[(i - first) * stride_ + row] = load<uint32_t>(source, i);
    }
  }

  std::span<const uint32_t> column(int64_t index) const {
    return std::span(words_).subspan((index - first_) * stride_, stride_ - padding);
  }

 private:
  static constexpr int64_t padding = 16;  ///< Rows that lie a power of two apart would evict each other from the cache.

  int64_t first_;
  int64_t stride_;
  std::vector<uint32_t> words_;
};

/// The version of a symmetric layer, whose zero points are all in the middle.
std::optional<ZeroPointOffset> offset_if_symmetric(const Tensor& zeros, const NumberFormat* type) {
  const auto are_all = [&](int byte) {
    return std::ranges::count(zeros.bytes, static_cast<std::byte>(byte)) == std::ssize(zeros.bytes);
  };
  if (are_all(type == numbers::int4 ? 0x88 : 0x80)) return ZeroPointOffset::none;
  if (are_all(type == numbers::int4 ? 0x77 : 0x7f)) return ZeroPointOffset::one;
  return std::nullopt;
}

/// The wrong version moves every weight by a step, so it is never assumed.
ZeroPointOffset offset_of(const Tensor& zeros, const NumberFormat* type, const QuantConfig& config) {
  const std::optional<ZeroPointOffset> seen = offset_if_symmetric(zeros, type);
  if (!config.gptq_offset) {
    if (seen) return *seen;
    fail(R"(no config says which version {} is of; put the model's config beside it, or a quantize_config.json of )"
         R"({{"bits": {}, "sym": false, "checkpoint_format": "gptq"}}, with "gptq_v2" for version 2)",
         zeros.name, type->bits);
  }
  const bool is_symmetric = std::ranges::none_of(config.schemes, &Quant::zero_points, &QuantScheme::quant);
  if (is_symmetric && seen && (seen == ZeroPointOffset::none) != (config.gptq_offset == ZeroPointOffset::none)) {
    fail("{} is of version {}, against the 'checkpoint_format' and 'sym' of {}; correct the config", zeros.name,
         seen == ZeroPointOffset::none ? 2 : 1, config.path.string());
  }
  return *config.gptq_offset;
}

template <int bits>
void add_gptq_readers(const Tensor& codes, const Tensor& zeros, ZeroPointOffset offset, StoredCodes& stored) {
  static constexpr int per_word = 32 / bits;
  static constexpr uint32_t mask = (1U << bits) - 1;
  static constexpr int middle = 1 << (bits - 1);
  stored.codes = [&codes](int64_t first, int64_t end, std::byte* out) {
    const TransposedWords words(codes, first, end);
    for (int64_t row = first, index = 0; row < end; ++row) {
      for (const uint32_t word : words.column(row)) store(out, index++, offset_fields<bits>(word));
    }
  };
  const uint32_t added_to_word = offset == ZeroPointOffset::one_carried ? ~0U / mask : 0;
  const int added_to_field = offset == ZeroPointOffset::one ? 1 : 0;
  stored.zero_point = [=, &zeros](int64_t row, int64_t group) {
    const uint32_t word = load<uint32_t>(zeros.bytes.data(), group * zeros.shape[1] + row / per_word) + added_to_word;
    return static_cast<int>(word >> row % per_word * bits & mask) + added_to_field - middle;
  };
}

}  // namespace

StoredCodes read_gptq(Parts& parts, const QuantConfig& config) {
  const Tensor& codes = parts.take(".qweight");
  const Tensor& scales = parts.take(".scales");
  const Tensor& zeros = parts.take(".qzeros");
  const int64_t n = matrix_shape(scales).k;
  const int64_t words = matrix_shape(codes).n;
  expect(codes, {"I32"}, {words, n});
  // A config may give single layers another width than its own, so the shapes decide.
  const NumberFormat* type = packed_type(zeros, matrix_shape(zeros).k, n);
  StoredCodes stored{.shape = {n, words * (32 / type->bits)}, .quant = {type}};
  if (config.always_has(&Quant::group_ids, type) && !parts.has(".g_idx")) {
    fail("{} has 'desc_act', but the tensor {}.g_idx is missing", config.path.string(), parts.prefix());
  }
  read_tables(parts, scales, zeros, config, stored);
  with_bits(type, [&](auto bits) { add_gptq_readers<bits>(codes, zeros, offset_of(zeros, type, config), stored); });
  return stored;
}

StoredCodes read_awq(Parts& parts, const QuantConfig& config) {
  const Tensor& codes = parts.take(".qweight");
  const Tensor& scales = parts.take(".scales");
  const Tensor& zeros = parts.take(".qzeros");
  StoredCodes stored{.shape = {matrix_shape(scales).k, matrix_shape(codes).n}, .quant = {numbers::int4}};
  const int64_t k = stored.shape.k;
  const int64_t row_codes = round_up(stored.shape.n, 8);
  expect(codes, {"I32"}, {k, row_codes / 8});
  read_tables(parts, scales, zeros, config, stored);
  stored.codes = [&codes](int64_t first, int64_t end, std::byte* out) {
    const TransposedWords words(codes, first / 8, ceil_div(end, 8));
    for (int64_t row = first; row < end; ++row) {
      const int64_t shift = 4 * even_first(row % 8, 8);
      for (const uint32_t word : words.column(row / 8)) *out++ = static_cast<std::byte>((word >> shift & 15) - 8);
    }
  };
  stored.zero_point = [=, fields = zeros.bytes.data()](int64_t row, int64_t group) {
    return offset_field<4>(fields, group * row_codes + even_first(row, 8));
  };
  return stored;
}

}  // namespace nmgen
