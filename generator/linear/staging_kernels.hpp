// One function for each kernel of templates/linear/staging/. All take StagingArguments.
#pragma once

#include <functional>

#include "formats/weight/packed_weight.hpp"
#include "generator/kernel.hpp"

namespace nmgen {

struct StagingKernel {
  Kernel kernel;
  std::function<int64_t(int64_t m)> blocks;
};

StagingKernel stage_x_kernel(const WeightInfo& weight);
StagingKernel spread_x_kernel(const WeightInfo& weight, int parts);
StagingKernel transpose_x_kernel(const WeightInfo& weight);
StagingKernel quantise_x_kernel(const WeightInfo& weight);
StagingKernel column_maxima_kernel(const WeightInfo& weight);
StagingKernel choose_outliers_kernel(const WeightInfo& weight);
StagingKernel outlier_products_kernel(const WeightInfo& weight);

}  // namespace nmgen
