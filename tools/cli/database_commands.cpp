#include "tools/cli/database_commands.hpp"

#include <algorithm>

#include "cache/contents_text.hpp"
#include "cache/database.hpp"
#include "support/errors.hpp"
#include "support/json.hpp"
#include "support/text.hpp"
#include "tools/cli/terminal.hpp"
#include "tuner/database_upkeep.hpp"

namespace nmgen {
namespace {

std::vector<Trial> winners_in(const Database& database) {
  std::vector<Trial> trials;
  for (const std::vector<Trial>& podium : podiums(database.contents().trials, 0)) trials.push_back(podium.front());
  std::ranges::sort(trials, [](const Trial& a, const Trial& b) {
    return a.gpu != b.gpu ? a.gpu < b.gpu : natural_less(a.problem, b.problem);
  });
  return trials;
}

/// Throws if any of it but a cubin is damaged.
Database sound_database(const std::filesystem::path& path) {
  Database database(path, Database::Access::read);
  database.check_integrity();
  return database;
}

/// With its intact cubins, if it is a database.
Contents contents_of(const std::filesystem::path& path) {
  if (const MappedFile file(path); !file.text().starts_with("SQLite format 3")) {
    return with_context(path.string(), [&] { return parse_contents(file.text()); });
  }
  const Database database = sound_database(path);
  Contents contents = database.contents();
  contents.cubins = database.cubins();
  std::erase_if(contents.cubins, [](const auto& cubin) { return cubin.second.empty(); });
  return contents;
}

template <class Record>
void append(std::vector<Record>& all, const std::vector<Record>& more) {
  all.insert(all.end(), more.begin(), more.end());
}

/// What is worth shipping: a rival is where another GPU's search starts.
Contents winners_and_rivals(const Contents& all) {
  constexpr size_t rivals = 3;
  Contents best{.cost_weights = all.cost_weights};
  for (const std::vector<Trial>& podium : podiums(all.trials, rivals)) append(best.trials, podium);
  return best;
}

/// `db merge -o` adds to a database, so the same slip here must not replace one.
void require_no_other_contents(const std::filesystem::path& output) {
  if (!std::filesystem::is_regular_file(output)) return;
  if (const MappedFile file(output); file.text().empty() || is_contents_text(file.text())) return;
  fail("{} exists and is not an earlier export; remove it, or choose another name", output.string());
}

}  // namespace

std::filesystem::path required_database_path(const std::filesystem::path& chosen) {
  std::filesystem::path path = database_path(chosen);
  if (path.empty()) fail("there is no cache folder for the tuning database; give --db, or set NMGEN_DB");
  return path;
}

std::filesystem::path checked_database_path(const std::filesystem::path& chosen) {
  std::filesystem::path path = database_path(chosen);
  if (std::filesystem::exists(path)) const Database opened(path, Database::Access::read);
  return path;
}

void refuse_to_replace_results(const std::filesystem::path& output) {
  if (std::filesystem::is_regular_file(output) && is_contents_text(MappedFile(output).text())) {
    fail("the output {} holds exported tuning results; choose another name", output.string());
  }
}

void run_database_list(const DatabaseListOptions& options) {
  const std::filesystem::path path = required_database_path(options.database);
  const bool never_used = options.database.empty() && !std::filesystem::exists(path);
  const auto winners = never_used ? std::vector<Trial>() : winners_in(sound_database(path));

  Json list = Json::array();
  Table table({{"GPU"}, {"problem"}, {"µs", right}, {"family"}, {"tiling"}});
  for (const Trial& trial : winners) {
    table.add_row({trial.gpu, trial.problem, fmt::format("{:.2f}", trial.microseconds), trial.family, trial.tiling});
    list.push_back({{"gpu", trial.gpu},
                    {"problem", trial.problem},
                    {"microseconds", trial.microseconds},
                    {"family", trial.family},
                    {"tiling", trial.tiling}});
  }
  if (options.json) {
    fmt::print("{}\n", Json{{"winners", list}}.dump(2));
  } else if (winners.empty()) {
    fmt::print("Nothing is tuned in {}.\n", path.string());
  } else {
    fmt::print("{}", table.text());
  }
}

void run_database_merge(const DatabaseMergeOptions& options) {
  Contents all;
  for (const std::filesystem::path& source : options.sources) {  // All are read before anything is written.
    Contents contents = contents_of(source);
    append(all.trials, contents.trials);
    append(all.cost_weights, contents.cost_weights);
    append(all.timings, contents.timings);
    all.cubins.merge(contents.cubins);
  }
  const std::filesystem::path path = required_database_path(options.database);
  Database database(path, Database::Access::write);
  const int64_t before = std::ssize(database.contents().trials);
  database.add(all);
  fmt::print("Added {} to {}, which had {}, and copied {}.\n",
             counted(std::ssize(database.contents().trials) - before, "trial"), path.string(), before,
             counted(std::ssize(all.cubins), "cubin"));
}

void run_database_export(const DatabaseExportOptions& options) {
  const std::filesystem::path path = required_database_path(options.database);
  const Contents all = sound_database(path).contents();
  const std::string text = to_text(options.winners ? winners_and_rivals(all) : all);
  if (options.output.empty()) {
    fmt::print("{}", text);
  } else {
    require_no_other_contents(options.output);
    write_text(options.output, text, path);
  }
}

void run_database_check(const DatabaseCheckOptions& options) {
  const std::filesystem::path path = required_database_path(options.database);
  const Database database = sound_database(path);
  const std::vector<Trial> trials = database.contents().trials;
  const Cubins cubins = database.cubins();
  int64_t bytes = 0;
  int64_t damaged = 0;
  for (const auto& [key, cubin] : cubins) {
    bytes += std::ssize(cubin);
    damaged += cubin.empty() ? 1 : 0;
  }
  if (damaged > 0) {
    fail("the database {} has {}; `nmgen db prune` removes what is damaged", path.string(),
         counted(damaged, "damaged cubin"));
  }
  const auto count = [&](Outcome outcome) { return std::ranges::count(trials, outcome, &Trial::outcome); };
  fmt::print("{} is sound: {}; {}, of which {} wrong and {} crashed; {} of {}.\n", path.string(),
             counted(std::ssize(winners_in(database)), "winner"), counted(std::ssize(trials), "trial"),
             count(Outcome::wrong), count(Outcome::crashed), counted(std::ssize(cubins), "cubin"), size_text(bytes));
}

void run_database_prune(const DatabasePruneOptions& options) {
  const std::filesystem::path path = required_database_path(options.database);
  const std::vector<Trial> trials = Database(path, Database::Access::read).contents().trials;  // It must exist.
  std::vector<Trial> unwanted = outdated_trials(trials);
  if (options.crashed) append(unwanted, trials_of_crashed(trials));

  Database database(path, Database::Access::write);
  const auto file_size = [&] { return size_text(static_cast<int64_t>(std::filesystem::file_size(path))); };
  const std::string size_before = file_size();
  const int64_t cubins_before = std::ssize(database.cubins());
  if (const int64_t damaged = database.prune(unwanted); damaged > 0) {
    fmt::print("Removed {}.\n", counted(damaged, "damaged row"));
  }
  fmt::print("Removed {} and {} from {}, which went from {} to {}.\n",
             counted(std::ssize(trials) - std::ssize(database.contents().trials), "trial"),
             counted(cubins_before - std::ssize(database.cubins()), "cubin"), path.string(), size_before, file_size());
}

}  // namespace nmgen
