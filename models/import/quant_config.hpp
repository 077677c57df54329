// What a config says of how a model's weights are quantised. Tensors' shapes tell most of it, but not all.
#pragma once

#include <filesystem>
#include <optional>

#include "formats/numbers/quant.hpp"

namespace nmgen {

/// How some of a model's layers are quantised.
struct QuantScheme {
  Quant quant;  ///< As described, which may be more than a kernel runs. Its `scale_format` means nothing.
  bool quantises_activations = false;  ///< Also in a way that `quant` cannot express.

  bool operator==(const QuantScheme&) const = default;
};

/// What must be added to GPTQ's stored zero points.
enum class ZeroPointOffset {
  none,         ///< Version 2.
  one,          ///< Version 1.
  one_carried,  ///< Version 1 from GPTQModel, which subtracts from whole words, so that a 0 borrows from the next.
};

struct QuantConfig {
  std::filesystem::path path;
  std::vector<QuantScheme> schemes;            ///< None where nothing is quantised.
  std::optional<ZeroPointOffset> gptq_offset;  ///< Nothing unless it describes GPTQ.
  bool scales_divide = false;
  bool quantises_outputs = false;  ///< Or the cache of keys and values.
  std::string unread_setting;      ///< One outside a description that is named as if it were about quantisation.

  /// Reads a `config.json`, with the configs inside it, or one of `quant_config_files`. Throws, naming it, at a method
  /// or a setting that we do not know.
  static QuantConfig read(const std::filesystem::path& path);

  /// The same, from all of those files in `folder`. Throws if they give the same tensors different meanings.
  static QuantConfig find(const std::filesystem::path& folder);

  /// Whether there are schemes for these codes, and all of them have the option.
  bool always_has(bool Quant::*option, const NumberFormat* weights) const;

  /// The quant of every layer, for when there are no tensors to look at. Throws if the layers differ.
  Quant only_quant(DType dtype) const;
};

/// The quant that holds the same weights exactly and that kernels take. It divides larger groups, and leaves
/// activations in `dtype` unless they suit the weights. Throws if there is none.
Quant runnable_quant(Quant described, DType dtype);

}  // namespace nmgen
