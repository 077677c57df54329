#pragma once

#include "generator/linear/family.hpp"
#include "generator/linear/warpgroup_shape.hpp"

namespace nmgen {

/// Encodes the tensor maps of a call's operands, and launches the warpgroup kernel with them.
ProductLaunch warpgroup_launch(const WarpgroupShape& shape, const LinearProblem& problem, const Target& target);

}  // namespace nmgen
