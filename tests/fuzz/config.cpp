#include "models/checkpoint/config.hpp"

#include "models/architectures/architectures.hpp"
#include "models/layers/survey.hpp"
#include "tests/fuzz/target.hpp"

void try_input(const std::string& input, const std::filesystem::path& scratch) {
  const std::filesystem::path config = scratch / "config.json";
  put_file(config, input);
  std::filesystem::remove(scratch / "copy.json");
  nmgen::copy_config(config, scratch / "copy.json", nmgen::DType::fp16, "nmgen-model.safetensors");
  if (nmgen::config_layers(config).size() < 500) nmgen::survey_model({.path = config, .fuse = true});
}
