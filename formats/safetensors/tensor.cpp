#include "formats/safetensors/tensor.hpp"

#include <algorithm>

#include <fmt/ranges.h>

#include "support/errors.hpp"

namespace nmgen {
namespace {

struct TensorType {
  std::string_view name;
  int bits;
};

/// In the order in which they are stored.
constexpr auto tensor_types = std::to_array<TensorType>({
    {"U64", 64},        {"I64", 64},    {"F64", 64},    {"C64", 64},    {"F32", 32}, {"U32", 32},
    {"I32", 32},        {"BF16", 16},   {"F16", 16},    {"U16", 16},    {"I16", 16}, {"F8_E5M2FNUZ", 8},
    {"F8_E4M3FNUZ", 8}, {"F8_E8M0", 8}, {"F8_E4M3", 8}, {"F8_E5M2", 8}, {"I8", 8},   {"U8", 8},
    {"F6_E3M2", 6},     {"F6_E2M3", 6}, {"F4", 4},      {"BOOL", 8},
});

const TensorType* type_of(const TensorInfo& tensor) {
  const auto* type = std::ranges::find(tensor_types, tensor.type, &TensorType::name);
  if (type == tensor_types.end()) fail("tensor {} has the unknown type '{}'", tensor.name, tensor.type);
  return type;
}

}  // namespace

std::optional<DType> TensorInfo::dtype() const {
  for (const DType candidate : dtypes) {
    if (type == tensor_type(candidate)) return candidate;
  }
  return std::nullopt;
}

int64_t TensorInfo::size_in_bytes() const {
  int64_t bits = type_of(*this)->bits;
  for (const int64_t size : shape) {
    if (__builtin_mul_overflow(bits, size, &bits)) fail("tensor {} is impossibly large: {}", name, describe());
  }
  if (bits % 8 != 0) fail("tensor {} is not a whole number of bytes: {}", name, describe());
  return bits / 8;
}

std::string TensorInfo::describe() const { return fmt::format("{} {}", type, shape); }

bool stored_before(const TensorInfo& a, const TensorInfo& b) {
  return a.type == b.type ? a.name < b.name : type_of(a) < type_of(b);
}

}  // namespace nmgen
