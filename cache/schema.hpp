// What makes a file a tuning database. docs/database.md describes the tables, and what may change in them.
#pragma once

#include "cache/sqlite.hpp"

namespace nmgen::schema {

/// Throws unless the file is empty, or is ours and no newer than we are. It comes before any statement.
void check_identity(const sqlite::Connection& connection);

/// Reads the whole file, and throws if any of it is damaged.
void check_integrity(const sqlite::Connection& connection);

/// False for an empty file. Throws if a newer nmgen has upgraded the file since it was opened.
bool exists(const sqlite::Connection& connection);

/// Inside a transaction.
void create_if_missing(const sqlite::Connection& connection);

}  // namespace nmgen::schema
