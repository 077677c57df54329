#pragma once

#include "nmgen/attention.hpp"
#include "nmgen/device.hpp"
#include "nmgen/error.hpp"
#include "nmgen/experts.hpp"
#include "nmgen/graph.hpp"
#include "nmgen/linear.hpp"
#include "nmgen/norm.hpp"
#include "nmgen/plan_info.hpp"
#include "nmgen/types.hpp"
