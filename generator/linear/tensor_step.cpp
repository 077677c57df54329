#include "generator/linear/tensor_step.hpp"

#include "generator/linear/weight_layout.hpp"

namespace nmgen {
namespace {

TensorStep step_of_atoms(const WeightInfo& info) {
  const kernels::AtomLayout layout = atom_layout(info);
  TensorStep step{.steps = layout.steps(),
                  .columns = layout.columns(),
                  .atom_bytes = layout.atom_bytes(),
                  .x_tiles = layout.x_tiles(),
                  .k_blocks = layout.x_tiles(),
                  .operand_bytes = layout.operand_bits / 8,
                  .x_columns = info.k,
                  .products = layout.fragments(),
                  .atom_registers = layout.atom_bytes() / (4 * kernels::warp_size)};
  if (layout.is_coded()) {
    step.expanded_registers = 4 * layout.fragments() / layout.x_tiles();
    step.expansion_instructions = 4 * layout.fragments() * 4.0;
  }
  if (is_in_bands(info)) {
    step.band_rows = info.pattern.grain_rows;
    step.gathers_x = info.pattern.grain_columns % layout.columns() != 0;
    step.piece_tokens = x_form(info) == XForm::transposed ? 16 / step.operand_bytes : 1;
  }
  return step;
}

TensorStep step_of_records(const WeightInfo& info, int parts) {
  const kernels::RecordLayout layout = record_layout(info);
  const int spans = layout.atom_spans();
  const bool is_split = info.dtype == DType::fp32;
  const bool is_sparse = fits_two_of_four(info);
  const int x_tiles = is_split ? spans * layout.split_span_columns(parts) / 64 : spans / 2;
  const int index_instructions = layout.masked ? 0 : 7 * layout.groups * layout.keep / layout.spans();
  return {
      .steps = layout.atoms(),
      .columns = spans * kernels::RecordLayout::span_columns,
      .atom_bytes = layout.atom_records() * layout.chunk_bytes(),
      .x_tiles = x_tiles,
      .k_blocks = is_split ? spans : x_tiles,
      .operand_bytes = 2,
      .x_columns = x_form(info) == XForm::spread ? spread_columns(info, parts) : info.k,
      .products = spans * (is_split    ? parts * (parts + 1)
                           : is_sparse ? 1
                                       : 2),
      .atom_registers = 12,
      .expanded_registers = is_split    ? 8 * parts
                            : is_sparse ? 8
                                        : 16,
      .expansion_instructions = 1.0 * spans * (is_sparse ? 55 : (is_split ? 30 + 40 * parts : 72) + index_instructions),
      .expansion_loads = spans * (is_sparse ? 6.0 : 24.0)};
}

}  // namespace

std::optional<TensorStep> tensor_step(const LinearProblem& problem) {
  if (is_in_atoms(problem.weight)) return step_of_atoms(problem.weight);
  if (problem.fp32 == Fp32Products::exact || !has_tensor_records(problem.weight)) return std::nullopt;
  return step_of_records(problem.weight, problem.split_parts());
}

bool suits_mma(const LinearProblem& problem, const Target& target) {
  const bool is_emulated = problem.weight.quant.activations == numbers::fp8 && target.arch == 90;
  return tensor_step(problem) && (!is_emulated || problem.batch <= 8);
}

}  // namespace nmgen
