#include "support/errors.hpp"
#include "tuner/bench/baseline.hpp"
#include "tuner/bench/cusparselt_api.hpp"

namespace nmgen {
namespace baselines::cusparselt {
namespace {

constexpr int token_multiple = 16;
constexpr int weight_multiple_bytes = 32;  // Of n and of k, each counted in the weight's values.
constexpr int alignment = 16;              // Of every operand, in bytes.

/// cuSPARSELt does not take this problem, or this GPU.
struct Declined : std::exception {};

std::optional<Api> open_library() {
  if (auto library = NvidiaLibrary::find("libcusparseLt.so.0")) return Api{std::move(*library)};
  return std::nullopt;
}

const std::optional<Api>& api() {
  static const auto opened = open_library();
  return opened;
}

void check(Status status) {
  if (Result{status.code} == Result::not_supported || Result{status.code} == Result::arch_mismatch) throw Declined();
  if (!status.ok()) fail("{} failed with cusparseStatus_t {}", status.call, status.code);
}

struct Handle {
  Context context;
  bool usable = api()->init(&context).ok();  // One soname serves CUDA 12 and 13, so it may be too new for the driver.
};

/// `init` takes the context, the object and `arguments`.
template <class Object>
std::shared_ptr<Object> make(const Context* context, const auto& init, const auto& destroy, auto... arguments) {
  auto object = std::make_shared<Object>();
  check(init(context, object.get(), arguments...));
  return {object.get(), [object, destroy](Object* owned) { (void)destroy(owned); }};
}

struct Compressed {
  std::shared_ptr<std::byte> memory;
  size_t bytes = 0;
};

/// Computes yᵀ = W xᵀ, since the sparse operand comes first. Row-major y is column-major yᵀ.
class CusparseltBaseline : public Baseline {
 public:
  CusparseltBaseline(Device& device, const Context& context, const BaselineOperands& operands)
      : context_(&context), scale_(operands.scale), x_(operands.x), y_(operands.y) {
    make_plan(operands);
    search(device, operands.dense_weight);

    // The algorithm that won decides the compressed form and the size of the workspace.
    const auto weight = compress(device, operands.dense_weight);
    weights_.emplace(device, weight.memory.get(), weight.bytes, operands.rotation_bytes);
    workspace_ = allocate_workspace(device);

    CusparseltBaseline::run(0, nullptr);  // Whatever a first run sets up is then not done inside a graph.
    device.synchronize();
  }

  int copies() const override { return weights_->copies(); }

  void run(int copy, Stream stream) const override {
    check(api()->multiply(context_, plan_.get(), &scale_, weights_->at(copy), x_, &beta, y_, y_, workspace_.get(),
                          &stream, 1));
  }

 private:
  void make_plan(const BaselineOperands& operands) {
    const int64_t m = round_up(operands.m, token_multiple), n = operands.n, k = operands.k;
    const auto matrix = [&](const auto& init, DataType type, int64_t rows, int64_t columns, Order order,
                            auto... sparsity) {
      const int64_t stride = order == Order::row_major ? columns : rows;
      return make<Matrix>(context_, init, api()->destroy_matrix, rows, columns, stride, alignment, type, order,
                          sparsity...);
    };
    weight_matrix_ = matrix(api()->init_sparse, input_type(operands), n, k, Order::row_major, Sparsity::half);
    x_matrix_ = matrix(api()->init_dense, input_type(operands), m, k, Order::row_major);
    y_matrix_ = matrix(api()->init_dense, data_type(operands.dtype), n, m, Order::column_major);

    // Of 8-bit operands it takes only this form, in which both run along k. Its factors are floats even for int8.
    const auto compute = operands.codes == numbers::int8 ? Compute::int32 : Compute::fp32;
    check(api()->init_matmul(context_, &matmul_, Operation::none, Operation::transpose, weight_matrix_.get(),
                             x_matrix_.get(), y_matrix_.get(), y_matrix_.get(), compute));
    // With this, the search is not bound to one compressed form.
    check(api()->set_matmul(context_, &matmul_, MatmulAttribute::uncompressed_matrix, &operands.dense_weight,
                            sizeof operands.dense_weight));
    check(api()->init_selection(context_, &selection_, &matmul_, Algorithm::standard));
    plan_ = make<Plan>(context_, api()->init_plan, api()->destroy_plan, &matmul_, &selection_);
  }

  /// Leaves the fastest algorithm in the plan.
  void search(Device& device, const void* dense_weight) {
    const auto weight = compress(device, dense_weight);
    const auto workspace = allocate_workspace(device);
    Stream stream = nullptr;
    check(api()->search(context_, plan_.get(), &scale_, weight.memory.get(), x_, &beta, y_, y_, workspace.get(),
                        &stream, 1));
    device.synchronize();
  }

  Compressed compress(Device& device, const void* dense_weight) const {
    size_t bytes = 0, scratch_bytes = 0;
    check(api()->compressed_size(context_, plan_.get(), &bytes, &scratch_bytes));
    const auto memory = device.allocate(bytes), scratch = device.allocate(scratch_bytes);
    check(api()->compress(context_, plan_.get(), dense_weight, memory.get(), scratch.get(), nullptr));
    device.synchronize();
    return {memory, bytes};
  }

  /// The library is never told the size, and its search tries algorithms besides the plan's, so this errs upward.
  std::shared_ptr<std::byte> allocate_workspace(Device& device) const {
    size_t needed = 0;
    check(api()->workspace_size(context_, plan_.get(), &needed));
    const size_t bytes = needed + workspace_bytes;
    auto workspace = device.allocate(bytes);
    device.fill(workspace.get(), std::byte{0}, bytes);
    return workspace;
  }

  Matmul matmul_;
  Selection selection_;  // Only version 0.8 has a function to destroy one.
  const Context* context_;
  float scale_;
  const void* x_;
  void* y_;
  std::shared_ptr<Matrix> weight_matrix_;
  std::shared_ptr<Matrix> x_matrix_;
  std::shared_ptr<Matrix> y_matrix_;
  std::shared_ptr<Plan> plan_;
  std::optional<Rotation> weights_;
  std::shared_ptr<std::byte> workspace_;
};

}  // namespace
}  // namespace baselines::cusparselt

std::unique_ptr<Baseline> make_cusparselt(Device& device, const BaselineOperands& operands) {
  using namespace baselines::cusparselt;
  // Checked here because the library prints when it refuses a problem.
  if (operands.dtype == DType::fp32 || (operands.codes == numbers::fp8 && !device.target().has_fp8())) return nullptr;
  const int multiple = weight_multiple_bytes / baselines::input_bytes(operands);
  if (operands.n % multiple != 0 || operands.k % multiple != 0) return nullptr;
  if (!api()) return nullptr;
  const auto& handle = baselines::handle_of<Handle>(device);
  if (!handle.usable) return nullptr;
  try {
    return std::make_unique<CusparseltBaseline>(device, handle.context, operands);
  } catch (const Declined&) {
    return nullptr;
  }
}

std::optional<std::string> cusparselt_path() {
  if (const auto& api = baselines::cusparselt::api()) return api->library.path();
  return std::nullopt;
}

}  // namespace nmgen
