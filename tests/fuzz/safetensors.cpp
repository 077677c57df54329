// The input is a file less its first 8 bytes, which a fuzzer would seldom keep in step. The header ends its first line.
#include "models/layers/survey.hpp"
#include "tests/fuzz/target.hpp"

void try_input(const std::string& input, const std::filesystem::path& scratch) {
  const uint64_t length = input.find('\n') + 1;
  put_file(scratch / "file", length == 0 ? input : std::string(reinterpret_cast<const char*>(&length), 8) + input);
  nmgen::survey_model({scratch / "file"});
}
