// In an MLP with no gate, AWQ divides the activation by a scale for each column. No model's own code does, so the next
// layer's weight takes the division.
#include "formats/weight/conversion.hpp"
#include "formats/weight/packing.hpp"
#include "models/import/forms.hpp"

namespace nmgen {
namespace {

/// Its columns, each over its divisor.
ReadRows divided_rows(const ModelTensor& weight, std::vector<float> divisors) {
  return [weight, divisors = std::move(divisors)](int64_t first, int64_t end, std::byte* out) {
    const int64_t k = std::ssize(divisors);
    TensorInfo rows{weight.name, weight.type, {end - first, k}};
    std::vector<std::byte> values((end - first) * k * sizeof(float));
    if (weight.codes) {
      weight.codes->decode(first, end, DType::fp32, values.data());
    } else {
      const SharedBytes stored = read_rows(weight.rows(), first, end, k * size_of(*weight.dtype()));
      std::ranges::copy(convert_tensor(rows, stored, DType::fp32).bytes, values.begin());
    }
    for (int64_t i = 0; i < (end - first) * k; ++i)
      store(values.data(), i, load<float>(values.data(), i) / divisors[i % k]);
    rows.type = tensor_type(DType::fp32);
    std::ranges::copy(convert_tensor(rows, SharedBytes::own(std::move(values)), *weight.dtype()).bytes, out);
  };
}

/// Returns whether the weight has lost its codes.
bool fold(ModelTensors& tensors, const std::string& scales_name, ModelTensor& weight) {
  const Tensor& scales = Parts(tensors, scales_name).take("");
  expect(scales, {"F16", "BF16", "F32"}, {matrix_shape(weight).k});
  std::vector<float> divisors(scales.shape[0]);
  std::ranges::generate(divisors, [read = float_reader(scales), i = 0]() mutable { return read(i++); });
  if (!std::ranges::all_of(divisors, [](float divisor) { return std::isnormal(divisor); }))
    fail("tensor {} has a scale that is zero or not finite", scales.name);
  weight.parts.push_back(&scales);
  if (!weight.form.empty() && std::ranges::count(divisors, 1.0F) == std::ssize(divisors)) return false;
  weight.decode = divided_rows(weight, std::move(divisors));
  weight.form = "AWQ";
  return std::exchange(weight.codes, nullptr) != nullptr;
}

}  // namespace

int64_t fold_activation_scales(ModelTensors& tensors, const IsConv1d& is_conv1d) {
  int64_t decoded = 0;
  for (const char* suffix : {".act.scales", ".gelu_impl.scales"}) {
    for (const std::string& mlp : prefixes_of(tensors, suffix)) {
      for (const char* next : {".dense_4h_to_h", ".down_proj", ".c_proj", ".fc_out"}) {
        const auto weight = tensors.find(mlp + next + ".weight");
        if (weight == tensors.end() || !weight->second.dtype() || is_conv1d(mlp + next)) continue;
        decoded += fold(tensors, mlp + suffix, weight->second) ? 1 : 0;
        break;
      }
    }
  }
  return decoded;
}

}  // namespace nmgen
