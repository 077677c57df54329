#include "tuner/shard.hpp"

#include <charconv>
#include <cstdlib>

#include "support/errors.hpp"

namespace nmgen {
namespace {

struct LauncherVariables {
  const char* index;
  const char* count;
  const char* local_rank;
};

// torchrun comes first, since Slurm may have started one of it on each machine.
constexpr LauncherVariables launchers[] = {{"RANK", "WORLD_SIZE", "LOCAL_RANK"},
                                           {"SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID"}};

/// Negative if it is no whole number.
int number_of(std::string_view digits) {
  int number = -1;
  return std::from_chars(digits.begin(), digits.end(), number).ptr == digits.end() ? number : -1;
}

Shard shard_of(std::string_view text) {
  const size_t slash = text.find('/');
  const Shard shard{number_of(text.substr(0, slash)), slash == text.npos ? -1 : number_of(text.substr(slash + 1))};
  if (shard.index < 0 || shard.index >= shard.count) {
    fail("'{}' is not a shard: write I/N with I from 0 to N-1, as in 0/4", text);
  }
  return shard;
}

}  // namespace

Shard Shard::parse(std::string_view text) {
  if (text != "auto") return shard_of(text);
  for (const LauncherVariables& names : launchers) {
    const char* index = std::getenv(names.index);
    const char* count = std::getenv(names.count);
    if (index == nullptr || count == nullptr) continue;
    Shard shard = with_context(fmt::format("{}/{}", names.index, names.count),
                               [&] { return shard_of(fmt::format("{}/{}", index, count)); });
    const char* local_rank = std::getenv(names.local_rank);
    shard.local_rank = local_rank != nullptr ? number_of(local_rank) : 0;
    if (shard.local_rank < 0) fail("{} is '{}', not a whole number", names.local_rank, local_rank);
    return shard;
  }
  fail("auto needs RANK and WORLD_SIZE from torchrun, or SLURM_PROCID and SLURM_NTASKS from srun; or write I/N");
}

}  // namespace nmgen
