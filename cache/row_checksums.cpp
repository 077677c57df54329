#include "cache/row_checksums.hpp"

#include <algorithm>
#include <array>
#include <bit>

#include <fmt/core.h>
#include <sqlite3.h>
#include <xxhash.h>

#include "cache/schema.hpp"

namespace nmgen::row_checksums {
namespace {

constexpr std::array checked_tables = {trials, cost_weights, timings};

void hash_values(sqlite3_context* context, int count, sqlite3_value** values) {
  uint64_t hash = 0;
  for (sqlite3_value* value : std::span(values, count)) {
    if (const int type = sqlite3_value_type(value); type == SQLITE_INTEGER || type == SQLITE_FLOAT) {
      const double number = sqlite3_value_double(value) + 0.0;  // SQLite stores no negative zero.
      hash = XXH64(&number, sizeof(number), hash);
    } else {
      const void* bytes = sqlite3_value_blob(value);
      hash = XXH64(bytes, sqlite3_value_bytes(value), hash + (type == SQLITE_TEXT ? 0 : 1));
    }
  }
  sqlite3_result_int64(context, std::bit_cast<int64_t>(hash));
}

bool has_checksums(const sqlite::Connection& connection, const Table& table) {
  return sqlite::Statement(connection, "SELECT 1 FROM pragma_table_info(?) WHERE name = 'checksum'")
      .bind(table.name)
      .step();
}

}  // namespace

void define_function(const sqlite::Connection& connection) {
  connection.check(sqlite3_create_function(connection.handle(), "row_checksum", -1, SQLITE_UTF8 | SQLITE_DETERMINISTIC,
                                           nullptr, hash_values, nullptr, nullptr));
}

std::string insertion(const Table& table, std::string_view on_conflict) {
  std::string values = "?1";
  for (int i = 0; i < std::ranges::count(table.columns, ','); ++i) values += fmt::format(", ?{}", i + 2);
  return fmt::format("INSERT INTO {0} ({1}, checksum) VALUES ({2}, row_checksum({2})) ON CONFLICT {3}", table.name,
                     table.columns, values, on_conflict);
}

std::string damage_test(const sqlite::Connection& connection, const Table& table) {
  if (!has_checksums(connection, table)) return "false";
  return fmt::format("(checksum NOT NULL AND checksum != row_checksum({}))", table.columns);
}

int64_t count_damaged(const sqlite::Connection& connection) {
  if (!schema::exists(connection)) return 0;
  int64_t damaged = 0;
  for (const Table& table : checked_tables) {
    sqlite::Statement count(
        connection, fmt::format("SELECT count(*) FROM {} WHERE {}", table.name, damage_test(connection, table)));
    count.step();
    damaged += count.integer(0);
  }
  return damaged;
}

void add_if_missing(const sqlite::Connection& connection) {
  for (const Table& table : checked_tables) {
    if (has_checksums(connection, table)) continue;
    connection.execute(
        fmt::format("ALTER TABLE {0} ADD COLUMN checksum INTEGER; UPDATE {0} SET checksum = row_checksum({1})",
                    table.name, table.columns)
            .c_str());
  }
}

void remove_damaged(const sqlite::Connection& connection) {
  for (const Table& table : checked_tables) {
    connection.execute(fmt::format("DELETE FROM {} WHERE {}", table.name, damage_test(connection, table)).c_str());
  }
}

}  // namespace nmgen::row_checksums
