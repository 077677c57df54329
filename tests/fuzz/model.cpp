// The input lists a model, so that its file is always sound and the readers of each form are reached.
#include <algorithm>
#include <stdexcept>

#include "models/checkpoint/packed_model.hpp"
#include "models/pack/pack_model.hpp"
#include "tests/fuzz/target.hpp"
#include "tests/support/listed_model.hpp"

void try_input(const std::string& input, const std::filesystem::path& scratch) {
  // Names that a parser has passed are UTF-8, and the writer relies on it.
  if (std::ranges::any_of(input, [](unsigned char byte) { return byte > 127; })) return;
  for (const char* output : {"packed", "unpacked"}) std::filesystem::remove_all(scratch / output);
  put_listed_model(scratch / "model", input);
  if (nmgen::is_packed(nmgen::Checkpoint(scratch / "model"))) {
    nmgen::survey_model({scratch / "model"});
    nmgen::unpack_model(scratch / "model", scratch / "unpacked");
    return;
  }
  nmgen::PackOptions options{{scratch / "model"}, scratch / "packed"};
  if (input.size() % 2 == 0) options.prune.push_back({{2, 4}});
  nmgen::pack_model(options);
  try {
    nmgen::unpack_model(scratch / "packed", scratch / "unpacked");
  } catch (const nmgen::Error& error) {
    throw std::logic_error(std::string("what was packed does not unpack: ") + error.what());
  }
}
