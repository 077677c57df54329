#include "cache/database.hpp"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <mutex>

#include "cache/cubin_table.hpp"
#include "cache/row_checksums.hpp"
#include "cache/schema.hpp"
#include "support/errors.hpp"

namespace nmgen {
namespace {

namespace fs = std::filesystem;

// Ties are broken by content, so that the order in which trials arrived never shows.
constexpr std::string_view trial_order =
    "gpu, problem, microseconds = 0, microseconds, family, tiling, kernel, outcome, detail, software";

fs::path environment_path(const char* name) {
  const char* value = std::getenv(name);
  return value ? value : "";
}

sqlite::Connection open(const fs::path& path, Database::Access access) {
  if (path.empty()) fail("there is no cache folder for the database: name a file with --db or NMGEN_DB");
  const bool create = access == Database::Access::write;
  std::error_code error;
  const auto status = fs::status(path, error);
  if (fs::exists(status) && !fs::is_regular_file(status)) throw DatabaseError(path, "is not a file");
  if (status.type() == fs::file_type::not_found) {
    if (!create) throw DatabaseError(path, "does not exist: `nmgen tune` and `nmgen compile` make it");
    if (path.has_parent_path() && !fs::create_directories(path.parent_path(), error) && error) {
      throw DatabaseError(path, "cannot have its folder made: " + error.message());
    }
  }
  return {path, create};
}

Outcome read_outcome(const sqlite::Connection& connection, std::string_view name) try {
  return parse_outcome(name);
} catch (const Error& error) {
  connection.fail_damaged(error.what());
}

Trial read_trial(const sqlite::Connection& connection, const sqlite::Statement& row) {
  return {.gpu = row.text(0),
          .problem = row.text(1),
          .family = row.text(2),
          .tiling = row.text(3),
          .kernel = row.text(4),
          .outcome = read_outcome(connection, row.text(5)),
          .microseconds = row.real(6),
          .detail = row.text(7),
          .software = row.text(8)};
}

/// `sql` has the columns of a trial as its parameters.
void run_for_each(const sqlite::Connection& connection, const std::string& sql, std::span<const Trial> trials) {
  sqlite::Statement statement(connection, sql);
  for (const Trial& trial : trials) {
    statement.bind(trial.gpu, trial.problem, trial.family, trial.tiling, trial.kernel, name_of(trial.outcome),
                   trial.microseconds, trial.detail, trial.software);
    statement.step();
  }
}

void insert_trials(const sqlite::Connection& connection, std::span<const Trial> trials) {
  run_for_each(connection, row_checksums::insertion(row_checksums::trials), trials);
}

void insert_timings(const sqlite::Connection& connection, std::span<const Timing> timings) {
  sqlite::Statement insert(connection, row_checksums::insertion(row_checksums::timings));
  for (const Timing& timing : timings) {
    insert.bind(timing.gpu, timing.problem, timing.m, timing.taken, timing.layer, timing.nmgen, timing.floor,
                timing.cublas, timing.cusparselt);
    insert.step();
  }
}

/// They replace the GPU's earlier ones where `condition` holds.
void insert_weights(const sqlite::Connection& connection, const CostWeights& weights, std::string_view condition) {
  const std::string update =
      fmt::format("(gpu) DO UPDATE SET samples = ?2, weights = ?3, checksum = excluded.checksum WHERE {}", condition);
  sqlite::Statement(connection, row_checksums::insertion(row_checksums::cost_weights, update))
      .bind(weights.gpu, weights.samples, weights.weights)
      .step();
}

}  // namespace

fs::path database_path(const fs::path& chosen) {
  if (!chosen.empty()) return chosen;
  if (auto named = environment_path("NMGEN_DB"); !named.empty()) return named;
  if (const auto cache = environment_path("XDG_CACHE_HOME"); cache.is_absolute()) return cache / "nmgen/tuning.db";
  if (const auto home = environment_path("HOME"); home.is_absolute()) return home / ".cache/nmgen/tuning.db";
  return {};
}

struct Database::State {
  explicit State(sqlite::Connection opened) : connection(std::move(opened)) {}

  /// What `read` makes of each intact row. `source` has the table's columns, and any conditions with `parameters`.
  template <class Read>
  auto select(const row_checksums::Table& table, std::string_view source, std::string_view order, const Read& read,
              const auto&... parameters) {
    std::vector<std::invoke_result_t<Read, const sqlite::Statement&>> records;
    const std::lock_guard lock(mutex);
    if (!schema::exists(connection)) return records;
    sqlite::Statement row(connection, fmt::format("SELECT {}, {} FROM {} ORDER BY {}", table.columns,
                                                  row_checksums::damage_test(connection, table), source, order));
    const auto last_column = static_cast<int>(std::ranges::count(table.columns, ',') + 1);
    for (row.bind(parameters...); row.step();) {
      if (row.integer(last_column) == 0) {
        records.push_back(read(row));
      } else {
        has_met_damage = true;
      }
    }
    return records;
  }

  std::vector<Trial> select_trials(std::string_view source, const auto&... parameters) {
    const auto read = [&](const sqlite::Statement& row) { return read_trial(connection, row); };
    return select(row_checksums::trials, source, trial_order, read, parameters...);
  }

  std::vector<CostWeights> select_cost_weights() {
    return select(row_checksums::cost_weights, "cost_weights", "gpu", [](const sqlite::Statement& row) {
      return CostWeights{row.text(0), row.integer(1), row.text(2)};
    });
  }

  std::vector<Timing> select_timings() {
    return select(row_checksums::timings, "timings", row_checksums::timings.columns, [](const sqlite::Statement& row) {
      return Timing{row.text(0), row.text(1), row.integer(2), row.integer(3), row.text(4),
                    row.real(5), row.real(6), row.real(7),    row.real(8)};
    });
  }

  void write(const auto& changes) {
    const std::lock_guard lock(mutex);
    sqlite::Transaction transaction(connection);
    schema::create_if_missing(connection);
    row_checksums::add_if_missing(connection);
    changes();
    transaction.commit();
  }

  std::mutex mutex;
  sqlite::Connection connection;
  std::atomic<bool> has_met_damage = false;
};

Database::Database(const fs::path& path, Access access, std::chrono::milliseconds patience)
    : state_(std::make_unique<State>(open(path, access))) {
  const auto& connection = state_->connection;
  set_patience(patience);
  schema::check_identity(connection);
  row_checksums::define_function(connection);
  if (access == Access::read) {
    // Rather than a read-only connection, which could not undo what a killed writer left half done, and so not read.
    connection.execute("PRAGMA query_only = ON");
    return;
  }
  connection.require_writable();
  schema::check_integrity(connection);
  state_->write([] {});  // Makes the tables, and fails now rather than after the caller has results to store.
}

Database::Database(Database&&) noexcept = default;
Database& Database::operator=(Database&&) noexcept = default;
Database::~Database() = default;

void Database::set_patience(std::chrono::milliseconds patience) {
  const std::lock_guard lock(state_->mutex);
  state_->connection.set_patience(patience);
}

void Database::add_trials(std::span<const Trial> trials) {
  state_->write([&] { insert_trials(state_->connection, trials); });
}

void Database::add(const Contents& contents) {
  state_->write([&, &connection = state_->connection] {
    insert_trials(connection, contents.trials);
    insert_timings(connection, contents.timings);
    for (const CostWeights& weights : contents.cost_weights) {
      insert_weights(connection, weights, "(?2, ?3) > (samples, weights)");
    }
    for (const auto& [key, cubin] : contents.cubins) cubin_table::add(connection, key, cubin);
    if (!contents.cubins.empty()) cubin_table::enforce_limit(connection);
  });
}

Contents Database::contents() const {
  return {state_->select_trials("trials"), state_->select_cost_weights(), state_->select_timings()};
}

std::vector<Trial> Database::trials(std::string_view gpu, std::string_view problem) const {
  return state_->select_trials("trials WHERE gpu = ? AND problem = ?", gpu, problem);
}

std::vector<Trial> Database::contenders(std::string_view gpu, std::string_view problem) const {
  return state_->select_trials("contenders WHERE gpu = ? AND problem = ?", gpu, problem);
}

std::vector<Trial> Database::contenders() const { return state_->select_trials("contenders"); }

CostWeights Database::cost_weights(std::string_view gpu) const {
  for (CostWeights& weights : state_->select_cost_weights()) {
    if (weights.gpu == gpu) return std::move(weights);
  }
  return {std::string(gpu)};
}

void Database::set_cost_weights(const CostWeights& weights) {
  state_->write([&] { insert_weights(state_->connection, weights, "true"); });
}

std::optional<std::vector<std::byte>> Database::cubin(std::string_view key) const {
  const std::lock_guard lock(state_->mutex);
  return schema::exists(state_->connection) ? cubin_table::find(state_->connection, key) : std::nullopt;
}

Cubins Database::cubins() const {
  const std::lock_guard lock(state_->mutex);
  return schema::exists(state_->connection) ? cubin_table::all(state_->connection) : Cubins();
}

void Database::check_integrity() const {
  const std::lock_guard lock(state_->mutex);
  schema::check_integrity(state_->connection);
  if (const int64_t rows = row_checksums::count_damaged(state_->connection); rows > 0) {
    throw DatabaseError(
        state_->connection.path(),
        fmt::format("has {} damaged row{}; `nmgen db prune` removes what is damaged", rows, rows > 1 ? "s" : ""));
  }
}

bool Database::has_met_damage() const { return state_->has_met_damage; }

int64_t Database::prune(std::span<const Trial> trials) {
  const sqlite::Connection& connection = state_->connection;
  int64_t damaged = 0;
  state_->write([&] {
    damaged = row_checksums::count_damaged(connection);
    row_checksums::remove_damaged(connection);
    run_for_each(
        connection,
        fmt::format("DELETE FROM trials WHERE ({}) = (?, ?, ?, ?, ?, ?, ?, ?, ?)", row_checksums::trials.columns),
        trials);
    connection.execute(R"(
      DELETE FROM timings AS old
      WHERE taken < (SELECT max(taken) FROM timings WHERE (gpu, problem, m) = (old.gpu, old.problem, old.m)))");
    cubin_table::remove_damaged(connection);
    cubin_table::enforce_limit(connection);
  });
  const std::lock_guard lock(state_->mutex);
  connection.execute("VACUUM");
  return damaged;
}

}  // namespace nmgen
