#include "formats/weight/experts_spec.hpp"

#include <cmath>

#include "support/errors.hpp"

namespace nmgen {

void ExpertCounts::require_valid() const {
  if (experts < 1 || experts > most_experts)
    fail("a layer has from 1 to {} experts, and not {}", most_experts, experts);
  if (total < experts) fail("the layer has {} experts, so the router cannot have just {}", experts, total);
  if (active < 1 || active > most_experts) {
    fail("a token has from 1 to {} active experts, and not {}", most_experts, active);
  }
}

void ExpertsSpec::require_valid() const {
  counts.require_valid();
  for (const Projection& projection : projections()) {
    LinearSpec{.weight = projection.weight, .gated = projection.gated}.require_valid();
    if (projection.weight.quant.outliers > 0 && projection.weight.k > 1 << outlier_column_bits) {
      fail("an expert with outliers has at most {} columns, and not {}", 1 << outlier_column_bits, projection.weight.k);
    }
  }
  if (gate_up.dtype != down.dtype) {
    fail("gate_up is {} and down is {}, but a layer has one dtype", name_of(gate_up.dtype), name_of(down.dtype));
  }
  if (const int64_t width = gated ? gate_up.n / 2 : gate_up.n; down.n != gate_up.k || down.k != width) {
    fail("gate_up is {}x{}, so {} a gate down must be {}x{}, and not {}x{}", gate_up.n, gate_up.k,
         gated ? "with" : "without", gate_up.k, width, down.n, down.k);
  }
  if (!(activation.limit > 0) || !std::isfinite(activation.alpha) || !std::isfinite(activation.up_offset)) {
    fail("an activation's limit must be positive, and its alpha and up_offset finite");
  }
  if (activation.alpha != 1 && activation.function != Activation::silu) {
    fail("alpha is for silu, and the activation is {}", name_of(activation.function));
  }
  if (activation.up_offset != 0 && !gated) fail("up_offset is for experts with a gate");
}

}  // namespace nmgen
