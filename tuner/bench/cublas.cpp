#include <limits>
#include <vector>

#include "formats/numbers/number_format.hpp"
#include "runtime/cuda/cuda_device.hpp"
#include "support/errors.hpp"
#include "tuner/bench/baseline.hpp"
#include "tuner/bench/cublas_api.hpp"

namespace nmgen {
namespace baselines::cublas {
namespace {

constexpr int heuristics_to_time = 8;
constexpr int least_launches = 4;  // In one graph, so that starting it is a small part of its time.
constexpr int replays = 3;
constexpr double never = std::numeric_limits<double>::infinity();

/// The newest that the driver supports.
std::optional<Api> open_library() {
  for (int major = has_gpu() ? std::min(driver_version().major, 13) : 13; major >= 12; --major) {
    if (auto library = NvidiaLibrary::find(fmt::format("libcublasLt.so.{}", major))) return Api{std::move(*library)};
  }
  return std::nullopt;
}

const std::optional<Api>& api() {
  static const auto opened = open_library();
  return opened;
}

void check(Status status) {
  if (!status.ok()) fail("{} failed with {}", status.call, api()->status_name(status.code));
}

/// False if cuBLAS declined the call. Throws for any other failure.
bool accepted(Status status) {
  if (Result{status.code} == Result::not_supported || Result{status.code} == Result::arch_mismatch) return false;
  check(status);
  return true;
}

template <class Object>
std::shared_ptr<Object> make(const auto& create, const auto& destroy, auto... arguments) {
  Object* object = nullptr;
  check(create(&object, arguments...));
  return {object, [destroy](Object* owned) { (void)destroy(owned); }};
}

/// cuBLAS is column-major, so to it a row-major matrix is its own transpose.
std::shared_ptr<Layout> transposed_layout(DataType type, int64_t rows, int64_t columns) {
  return make<Layout>(api()->create_layout, api()->destroy_layout, type, columns, rows, columns);
}

struct Handle {
  Handle() { check(api()->create(&context)); }
  Context* context = nullptr;
};

/// Computes yᵀ = W xᵀ. With W transposed and x not, this is also the one form that 8-bit tensor cores take.
class CublasBaseline : public Baseline {
 public:
  CublasBaseline(Device& device, const BaselineOperands& operands)
      : context_(handle_of<Handle>(device).context),
        codes_(operands.codes),
        scale_(operands.scale),
        sums_(is_integer() ? device.allocate(operands.m * operands.n * sizeof(int32_t)) : nullptr),
        x_(operands.x),
        y_(is_integer() ? sums_.get() : operands.y),
        weights_(device, operands.dense_weight, operands.n * operands.k * input_bytes(operands),
                 operands.rotation_bytes),
        workspace_(device.allocate(workspace_bytes)),
        weight_layout_(transposed_layout(input_type(operands), operands.n, operands.k)),
        x_layout_(transposed_layout(input_type(operands), operands.m, operands.k)),
        y_layout_(
            transposed_layout(is_integer() ? DataType::int32 : data_type(operands.dtype), operands.m, operands.n)),
        matmul_(make<Matmul>(api()->create_matmul, api()->destroy_matmul, is_integer() ? Compute::int32 : Compute::fp32,
                             is_integer() ? DataType::int32 : DataType::fp32)) {
    const auto transpose = Operation::transpose;
    check(api()->set_matmul(matmul_.get(), MatmulAttribute::operation_a, &transpose, sizeof transpose));
  }

  /// Keeps the fastest of the algorithms that cuBLAS proposes. False if none runs.
  bool search(Device& device) {
    keep_fastest(device);
    if (codes_ == numbers::fp8) {
      set_fast_accumulation(true);
      set_fast_accumulation(keep_fastest(device));
    }
    return fastest_ < never;
  }

  int copies() const override { return weights_.copies(); }
  void run(int copy, Stream stream) const override { check(multiply(algorithm_, copy, stream)); }
  const void* integer_sums() const override { return sums_.get(); }

 private:
  bool is_integer() const { return codes_ == numbers::int8; }

  /// With this, fp8 sums stay in the tensor cores' short form to the end.
  void set_fast_accumulation(bool on) {
    const int8_t value = on ? 1 : 0;
    check(api()->set_matmul(matmul_.get(), MatmulAttribute::fast_accumulation, &value, sizeof value));
  }

  /// Whether any algorithm for the present settings is the fastest so far.
  bool keep_fastest(Device& device) {
    const double before = fastest_;
    for (const auto& heuristic : heuristics()) {
      // A first run outside any graph also lets cuBLAS load the kernel.
      if (heuristic.status != 0 || !accepted(multiply(heuristic.algorithm, 0, nullptr))) continue;
      const double microseconds = time(device, heuristic.algorithm);
      if (microseconds < fastest_) {
        fastest_ = microseconds;
        algorithm_ = heuristic.algorithm;
      }
    }
    return fastest_ < before;
  }

  std::vector<Heuristic> heuristics() const {
    const auto preference = make<Preference>(api()->create_preference, api()->destroy_preference);
    check(api()->set_preference(preference.get(), PreferenceAttribute::max_workspace_bytes, &workspace_bytes,
                                sizeof workspace_bytes));
    std::vector<Heuristic> found(heuristics_to_time);
    int count = 0;
    const auto status =
        api()->heuristics(context_, matmul_.get(), weight_layout_.get(), x_layout_.get(), y_layout_.get(),
                          y_layout_.get(), preference.get(), heuristics_to_time, found.data(), &count);
    found.resize(accepted(status) ? count : 0);
    return found;
  }

  double time(Device& device, const Algorithm& algorithm) const {
    const auto launches = round_up(least_launches, copies());
    const auto recording = device.record([&](Stream stream) {
      for (int launch = 0; launch < launches; ++launch) check(multiply(algorithm, launch, stream));
    });
    std::array<double, replays> times{};
    for (double& replay : times) replay = recording->time_microseconds();
    return std::ranges::min(times);
  }

  Status multiply(const Algorithm& algorithm, int copy, Stream stream) const {
    // Integer sums take integer factors. Zero has the same bits in both types.
    static constexpr int32_t one = 1;
    const void* alpha = is_integer() ? static_cast<const void*>(&one) : &scale_;
    return api()->multiply(context_, matmul_.get(), alpha, weights_.at(copy), weight_layout_.get(), x_, x_layout_.get(),
                           &beta, y_, y_layout_.get(), y_, y_layout_.get(), &algorithm, workspace_.get(),
                           workspace_bytes, stream);
  }

  Context* context_;
  const NumberFormat* codes_;
  float scale_;
  std::shared_ptr<std::byte> sums_;
  const void* x_;
  void* y_;
  Rotation weights_;
  std::shared_ptr<std::byte> workspace_;
  std::shared_ptr<Layout> weight_layout_;
  std::shared_ptr<Layout> x_layout_;
  std::shared_ptr<Layout> y_layout_;
  std::shared_ptr<Matmul> matmul_;
  Algorithm algorithm_{};
  double fastest_ = never;
};

}  // namespace
}  // namespace baselines::cublas

std::unique_ptr<Baseline> make_cublas(Device& device, const BaselineOperands& operands) {
  if (!baselines::cublas::api()) return nullptr;
  auto baseline = std::make_unique<baselines::cublas::CublasBaseline>(device, operands);
  if (!baseline->search(device)) return nullptr;
  return baseline;
}

std::optional<std::string> cublas_path() {
  if (const auto& api = baselines::cublas::api()) return api->library.path();
  return std::nullopt;
}

}  // namespace nmgen
