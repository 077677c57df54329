#include "generator/attention/family.hpp"

#include <array>

namespace nmgen {

AttentionFamily csr_family();
AttentionFamily windows_family();

std::span<const AttentionFamily> attention_families() {
  static const std::array families{csr_family(), windows_family()};
  return families;
}

}  // namespace nmgen
