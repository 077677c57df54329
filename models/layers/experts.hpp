// Which layers are experts, and what each GPU runs of them. The commands and the Python package both ask here.
#pragma once

#include "formats/weight/slicing.hpp"
#include "models/architectures/architectures.hpp"

namespace nmgen {

enum class ExpertRole : uint8_t { gate, up, down };

/// What a name such as `model.layers.0.mlp.experts.7.up_proj` says.
struct ExpertPlace {
  std::string mixture;  ///< All that comes before the number.
  int64_t expert = 0;
  ExpertRole role = ExpertRole::gate;

  /// The same for all the layers that one kernel runs: a mixture's gates and up projections, or its down projections.
  using Projection = std::pair<std::string, bool>;
  Projection projection() const { return {mixture, role == ExpertRole::down}; }

  /// The usual name of its weight.
  std::string tensor() const;

  auto operator<=>(const ExpertPlace&) const = default;
};

/// Of a layer or its weight. Nothing if it is no expert's.
std::optional<ExpertPlace> expert_place(std::string_view name);

/// Experts that one grouped product can run: none is missing, and they differ only in their values.
struct Mixture {
  std::string name;
  std::vector<std::vector<std::string>> experts;  ///< The layers of each: any gate, then up, then down.
  WeightInfo up;                                  ///< And the gate's.
  WeightInfo down;

  bool is_gated() const { return experts.front().size() == 3; }
};

std::vector<Mixture> mixtures_among(const std::vector<ModelLayer>& layers);

/// The weight that holds a gate's rows and then its up projection's.
WeightInfo gate_up_of(WeightInfo up);

struct ExpertShare {
  IndexRange experts;
  IndexRange width;
};

/// What GPU `rank` holds. Any division gives the same sum, so the width is cut where its groups and blocks allow. Where
/// that would leave a GPU nothing, or with `by_experts`, each takes whole experts.
ExpertShare expert_share(const Mixture& mixture, int rank, int gpus, bool by_experts);

/// Takes the mixtures' layers out of `layers`, and returns an entry for each distinct share of each mixture.
std::vector<ModelLayer> take_mixtures(std::vector<ModelLayer>& layers, const std::filesystem::path& config, int gpus,
                                      bool by_experts);

}  // namespace nmgen
