#include <future>
#include <thread>

#include <sys/wait.h>

#include "tests/cache/stored_database.hpp"
#include "tests/support/file_trouble.hpp"
#include "tests/support/scoped_variable.hpp"

namespace nmgen::cache_tests {

using Trials = std::vector<Trial>;

TEST_CASE("the database is the chosen file, else NMGEN_DB, else in the cache folder") {
  const ScopedVariable named("NMGEN_DB", "named.db"), cache("XDG_CACHE_HOME", "/cache"), home("HOME", "/home/me");
  CHECK(database_path("chosen.db") == "chosen.db");
  CHECK(database_path({}) == "named.db");
  named.set("");
  CHECK(database_path({}) == "/cache/nmgen/tuning.db");
  cache.set(nullptr);
  CHECK(database_path({}) == "/home/me/.cache/nmgen/tuning.db");
  home.set(nullptr);
  CHECK(database_path({}).empty());
  CHECK_THROWS_WITH(Database({}, Access::write), contains("--db"));
}

TEST_CASE("trials come back whole and fastest first, with the untimed last") {
  const TemporaryFolder folder;
  const auto path = folder / "new/folder/tuning.db";
  auto rejected = trial("a", 0, Outcome::rejected);
  rejected.detail = "error: expected a ';'\n\"); DROP TABLE trials; --";
  auto elsewhere = trial("d", 1);
  elsewhere.gpu = "A100";
  Database(path, Access::write)
      .add_trials(Trials{rejected, trial("b", 0.3, Outcome::timed), trial("c", 0.1), elsewhere});

  const Database database(path, Access::read);
  CHECK(database.trials("H100", "n=64 k=64") == Trials{trial("c", 0.1), trial("b", 0.3, Outcome::timed), rejected});
  CHECK(database.trials("H100", "").empty());
  CHECK(database.contenders() == Trials{elsewhere, trial("c", 0.1)});
}

TEST_CASE_METHOD(StoredDatabase, "adding a trial again changes nothing") {
  const auto before = snapshot();
  Database(path, Access::write).add_trials(Trials{stored_trial, stored_trial});
  CHECK((snapshot() == before));
}

TEST_CASE_METHOD(StoredDatabase, "trials are added all or none") {
  Database database(path, Access::write);
  CHECK_THROWS_WITH(database.add_trials(Trials{trial("a", 1), trial("b", -1)}), contains(path));
  CHECK(database.contenders() == Trials{stored_trial});
}

TEST_CASE_METHOD(StoredDatabase,
                 "a candidate that was ever wrong or crashed stops contending until its kernel changes") {
  Database database(path, Access::write);
  database.add_trials(Trials{trial("a", 1), trial("a", 0, GENERATE(Outcome::wrong, Outcome::crashed))});
  CHECK(database.contenders("H100", "n=64 k=64") == Trials{stored_trial});

  auto mended = trial("a", 2);
  mended.kernel = "def";
  database.add_trials(Trials{mended});
  CHECK(database.contenders("H100", "n=64 k=64") == Trials{mended, stored_trial});
}

TEST_CASE_METHOD(StoredDatabase, "the winners view holds each problem's fastest contender, and when it was added") {
  Database(path, Access::write).add_trials(Trials{trial("fast", 1), trial("unverified", 0.5, Outcome::timed)});
  const sqlite::Connection connection(path, false);
  sqlite::Statement winners(connection, "SELECT tiling, added, typeof(added) FROM winners");
  REQUIRE(winners.step());
  CHECK(winners.text(0) == "fast");
  CHECK(winners.integer(1) > 1'700'000'000);
  CHECK(winners.text(2) == "integer");
  CHECK_FALSE(winners.step());
}

TEST_CASE_METHOD(StoredDatabase, "a cubin that fails its checksum is absent, and can be replaced") {
  CHECK((Database(path, Access::read).cubin("stored") == stored_cubin));
  CHECK_FALSE(Database(path, Access::read).cubin("other").has_value());
  overwrite(file_contents(path).rfind("ZZZZ"), "Y");

  Database database(path, Access::write);
  CHECK_FALSE(database.cubin("stored").has_value());
  database.add(cubin_under("stored"));
  CHECK((database.cubin("stored") == stored_cubin));
}

TEST_CASE_METHOD(StoredDatabase, "a row of any table that fails its checksum is left out, reported and pruned") {
  Contents contents{{stored_trial}, {{"H100", 7, "learnt"}}, {{"H100", "p", 3, 1, "up_proj", 1.5, 1, 3, 0}}};
  Database(path, Access::write).add(contents);
  Database(path, Access::read).check_integrity();
  const double time = stored_trial.microseconds;
  std::string big_endian(reinterpret_cast<const char*>(&time), sizeof(time));
  std::ranges::reverse(big_endian);
  const std::string word = GENERATE_COPY(as<std::string>(), "warps=4", big_endian, "learnt", "up_proj");
  overwrite(file_contents(path).rfind(word) + word.size() - 1, "!");
  if (word == "learnt") {
    contents.cost_weights.clear();
  } else if (word == "up_proj") {
    contents.timings.clear();
  } else {
    contents.trials.clear();
  }

  Database database(path, Access::write);
  CHECK((database.contents() == contents));
  CHECK(database.has_met_damage());
  CHECK_THROWS_WITH(database.check_integrity(), contains("1 damaged row"));
  CHECK(database.prune({}) == 1);
  database.check_integrity();
  CHECK((database.contents() == contents));
}

TEST_CASE_METHOD(StoredDatabase, "a file without checksums is read, and gains them when it is written") {
  run_sql("ALTER TABLE trials DROP COLUMN checksum");
  CHECK(Database(path, Access::read).contenders() == Trials{stored_trial});
  CHECK(Database(path, Access::write).contenders() == Trials{stored_trial});
  run_sql("UPDATE trials SET family = 'other'");
  CHECK_THROWS_WITH(Database(path, Access::read).check_integrity(), contains("damaged row"));
  run_sql("UPDATE trials SET checksum = NULL");  // As an earlier nmgen adds a row.
  CHECK(Database(path, Access::read).contenders().size() == 1);
}

TEST_CASE_METHOD(StoredDatabase, "reading makes and changes no file") {
  const auto before = snapshot();
  CHECK_THROWS_WITH(Database(folder / "missing.db", Access::read), contains("missing.db does not exist"));
  CHECK_THROWS_WITH(Database(folder.path(), Access::read), contains("is not a file"));
  Database database(path, Access::read);
  CHECK(database.contenders() == Trials{stored_trial});
  CHECK_THROWS_AS(database.add(cubin_under("new")), Error);
  CHECK((snapshot() == before));
}

TEST_CASE_METHOD(StoredDatabase, "an empty file is an empty database") {
  put_file(path, "");
  const Database reader(path, Access::read);
  CHECK(reader.contenders().empty());
  CHECK_FALSE(reader.cubin("stored").has_value());
  Database(path, Access::write).add_trials(Trials{stored_trial});
  CHECK(reader.contenders() == Trials{stored_trial});
}

TEST_CASE_METHOD(StoredDatabase, "a read-only database is read, and refused for writing") {
  const ReadOnly read_only(path);
  CHECK(Database(path, Access::read).contenders() == Trials{stored_trial});
  CHECK_THROWS_WITH(Database(path, Access::write), contains("read-only"));
}

TEST_CASE_METHOD(StoredDatabase, "a foreign, newer or damaged file is refused and left as it is") {
  const auto complaint = spoil();
  const auto before = snapshot();
  CHECK_THROWS_WITH(Database(path, Access::write), contains(path) && contains(complaint));
  CHECK_THROWS_WITH(Database(path, Access::read).contenders(), contains(path) && contains(complaint));
  CHECK((snapshot() == before));
}

TEST_CASE_METHOD(StoredDatabase, "a file that is upgraded while it is open is no longer written") {
  Database database(path, Access::write);
  run_sql("PRAGMA user_version = 2");
  const auto before = snapshot();
  CHECK_THROWS_WITH(database.add(cubin_under("new")), contains("upgrade nmgen"));
  CHECK((snapshot() == before));
}

TEST_CASE_METHOD(StoredDatabase, "a lock is waited for, within limits") {
  std::optional<ExclusiveLock> lock(path);
  CHECK_THROWS_WITH(Database(path, Access::write, std::chrono::milliseconds(1)), contains("is locked"));

  auto waiting = std::async(std::launch::async, [&] { return Database(path, Access::write).contenders(); });
  std::this_thread::sleep_for(std::chrono::milliseconds(50));
  lock.reset();
  CHECK(waiting.get() == Trials{stored_trial});
}

TEST_CASE_METHOD(StoredDatabase, "a writer that is killed loses only its own transaction") {
  const auto before = file_contents(path);
  if (fork() == 0) {
    // With so small a cache, the changes reach the file before any commit.
    const sqlite::Connection connection(path, false);
    connection.execute(
        "PRAGMA cache_size = 1; BEGIN IMMEDIATE; DELETE FROM trials; UPDATE cubins SET bytes = zeroblob(500000)");
    raise(SIGKILL);
  }
  wait(nullptr);
  REQUIRE((file_contents(path) != before));

  const Database database(path, Access::read);
  CHECK(database.contenders() == Trials{stored_trial});
  CHECK((database.cubin("stored") == stored_cubin));
}

TEST_CASE_METHOD(StoredDatabase, "the oldest cubins make way for new ones, and trials stay") {
  const ScopedVariable limit("NMGEN_CUBIN_LIMIT_MB", "0.05");
  Database database(path, Access::write);
  database.add(cubin_under("second"));
  CHECK(database.cubins().size() == 2);
  database.add(cubin_under("third"));
  CHECK((database.cubins() == Cubins{{"second", stored_cubin}, {"third", stored_cubin}}));
  CHECK(database.contenders() == Trials{stored_trial});

  limit.set(GENERATE("1 GB", "-1", "nan"));
  CHECK_THROWS_WITH(database.add(cubin_under("fourth")), contains("NMGEN_CUBIN_LIMIT_MB"));
  CHECK(database.cubins().size() == 2);
}

TEST_CASE("many writers make and fill one database at once") {
  const TemporaryFolder folder;
  const auto path = folder / "new/tuning.db";
  std::vector<std::future<void>> writers(8);
  for (size_t index = 0; index < writers.size(); ++index) {
    writers[index] = std::async(std::launch::async, [&, index] {
      Database(path, Access::write).add_trials(Trials{stored_trial, trial(std::to_string(index), 1)});
    });
  }
  for (auto& writer : writers) writer.get();
  CHECK(Database(path, Access::read).contenders().size() == writers.size() + 1);
}

}  // namespace nmgen::cache_tests
