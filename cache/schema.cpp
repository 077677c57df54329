#include "cache/schema.hpp"

#include <array>

#include <fmt/core.h>

namespace nmgen::schema {
namespace {

constexpr int64_t application_id = 0x6e6d676e;  // "nmgn"
constexpr int64_t current_version = 1;

// A trial is its own key, less the time when it was added, so that two databases merge as a union.
// A cubin's bytes come last, so that a query can weigh cubins by age without reading them.
constexpr const char* tables = R"(
CREATE TABLE trials (
  gpu          TEXT NOT NULL,
  problem      TEXT NOT NULL,
  family       TEXT NOT NULL,
  tiling       TEXT NOT NULL,
  kernel       TEXT NOT NULL,
  outcome      TEXT NOT NULL CHECK (outcome IN ('timed', 'verified', 'wrong', 'rejected', 'crashed')),
  microseconds REAL NOT NULL CHECK (microseconds >= 0),
  detail       TEXT NOT NULL,
  software     TEXT NOT NULL,
  added        INTEGER NOT NULL DEFAULT (strftime('%s', 'now')),
  PRIMARY KEY (gpu, problem, family, tiling, kernel, outcome, microseconds, detail, software)
) WITHOUT ROWID;

CREATE TABLE cubins (
  key      TEXT NOT NULL PRIMARY KEY,
  added    INTEGER NOT NULL DEFAULT (strftime('%s', 'now')),
  checksum INTEGER NOT NULL,
  bytes    BLOB NOT NULL
);

CREATE VIEW contenders AS
SELECT * FROM trials AS trial
WHERE outcome = 'verified' AND NOT EXISTS (
  SELECT 1 FROM trials
  WHERE (gpu, problem, family, tiling, kernel) = (trial.gpu, trial.problem, trial.family, trial.tiling, trial.kernel)
    AND outcome IN ('wrong', 'crashed'));

CREATE VIEW winners AS
SELECT gpu, problem, family, tiling, kernel, microseconds, software, added FROM (
  SELECT *, row_number() OVER (
    PARTITION BY gpu, problem
    ORDER BY microseconds = 0, microseconds, family, tiling, kernel, detail, software) AS place
  FROM contenders)
WHERE place = 1;

CREATE TABLE cost_weights (
  gpu     TEXT NOT NULL PRIMARY KEY,
  samples INTEGER NOT NULL,
  weights TEXT NOT NULL
) WITHOUT ROWID;

CREATE TABLE timings (
  gpu           TEXT NOT NULL,
  problem       TEXT NOT NULL,
  m             INTEGER NOT NULL,
  taken         INTEGER NOT NULL,
  layer         TEXT NOT NULL,
  nmgen_us      REAL NOT NULL,
  floor_us      REAL NOT NULL,
  cublas_us     REAL NOT NULL,
  cusparselt_us REAL NOT NULL,
  PRIMARY KEY (gpu, problem, m, taken, layer, nmgen_us, floor_us, cublas_us, cusparselt_us)
) WITHOUT ROWID;
)";

/// The start of every SQLite file.
struct Header {
  std::array<char, 100> bytes{};

  bool is_sqlite() const { return std::string_view(bytes.data(), 15) == "SQLite format 3"; }
  int64_t user_version() const { return big_endian_at(60); }
  int64_t application_id() const { return big_endian_at(68); }

  int64_t big_endian_at(int offset) const {
    int64_t value = 0;
    for (int i = 0; i < 4; ++i) value = value << 8 | static_cast<unsigned char>(bytes[offset + i]);
    return value;
  }
};

void check_version(const sqlite::Connection& connection, int64_t version) {
  if (version <= current_version) return;
  throw DatabaseError(connection.path(),
                      fmt::format("has version {}, and this nmgen knows only {}: upgrade nmgen, or choose another file "
                                  "with --db or NMGEN_DB",
                                  version, current_version));
}

}  // namespace

void check_identity(const sqlite::Connection& connection) {
  Header header;
  if (!connection.peek(std::span(header.bytes).first(1))) return;
  const bool whole = connection.peek(header.bytes);
  if (header.is_sqlite() && !whole) connection.fail_damaged("its header is cut off");
  if (!header.is_sqlite() || header.application_id() != application_id) {
    throw DatabaseError(connection.path(), "is not one of nmgen's: choose another file with --db or NMGEN_DB");
  }
  check_version(connection, header.user_version());
  if (header.user_version() == 0) connection.fail_damaged("it has no version");
}

void check_integrity(const sqlite::Connection& connection) {
  sqlite::Statement check(connection, "PRAGMA integrity_check(1)");
  check.step();
  const auto verdict = check.text(0);
  // A finding may follow a line that only names the database.
  if (verdict != "ok") connection.fail_damaged(verdict.substr(verdict.rfind('\n') + 1));
}

bool exists(const sqlite::Connection& connection) {
  sqlite::Statement version(connection, "PRAGMA user_version");
  version.step();
  check_version(connection, version.integer(0));
  return version.integer(0) > 0;
}

void create_if_missing(const sqlite::Connection& connection) {
  if (exists(connection)) return;
  connection.execute(tables);
  // A pragma takes no bound parameters.
  connection.execute(
      fmt::format("PRAGMA application_id = {}; PRAGMA user_version = {}", application_id, current_version).c_str());
}

}  // namespace nmgen::schema
