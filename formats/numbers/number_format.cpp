#include "formats/numbers/number_format.hpp"

#include "formats/numbers/codecs.hpp"
#include "support/errors.hpp"

namespace nmgen {

std::string_view name_of(DType dtype) {
  if (dtype == DType::fp32) return "fp32";
  return dtype == DType::fp16 ? "fp16" : "bf16";
}

DType parse_dtype(std::string_view text) {
  for (const DType dtype : {DType::fp32, DType::fp16, DType::bf16}) {
    if (text == name_of(dtype)) return dtype;
  }
  fail("'{}' is not a dtype: use fp32, fp16 or bf16", text);
}

std::vector<float> to_floats(std::span<const std::byte> bytes, DType dtype) {
  std::vector<float> values(bytes.size() / size_of(dtype));
  with_element(dtype, [&]<class Element>(Element) {
    for (int64_t i = 0; i < std::ssize(values); ++i) values[i] = load_float<Element>(bytes.data(), i);
  });
  return values;
}

std::vector<std::byte> from_floats(std::span<const float> values, DType dtype) {
  std::vector<std::byte> bytes(values.size() * size_of(dtype));
  with_element(dtype, [values, out = bytes.data()]<class Element>(Element) {
    for (int64_t i = 0; i < std::ssize(values); ++i) store(out, i, Element::from_float(values[i]));
  });
  return bytes;
}

}  // namespace nmgen
