#pragma once

#include "models/layers/survey.hpp"

namespace nmgen {

/// A table of the layers with what packing gains, one of those that nearly fit a pattern, and one of the skipped
/// matrices with their reasons.
std::string survey_text(const ModelSurvey& survey);

struct InspectOptions {
  ModelChoice model;
  bool undirected = false;  ///< For when the path is a graph's.
  bool json = false;
};

void run_inspect(const InspectOptions& options);

}  // namespace nmgen
