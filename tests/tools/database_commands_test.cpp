#include <algorithm>

#include "cache/contents_text.hpp"
#include "generator/linear/problem.hpp"
#include "tests/cache/stored_database.hpp"
#include "tests/support/checkpoints.hpp"
#include "tests/support/nmgen_command.hpp"
#include "tests/support/trials.hpp"

namespace nmgen::cache_tests {
namespace {

struct DatabaseCommands {
  TemporaryFolder folder;
  Target target = Target::named("H100");
  LinearProblem problem{{{256, 512, DType::bf16, {2, 4}}}, 16};
  std::vector<Candidate> candidates = problem.candidates(target);

  /// Of a real candidate, with its current kernel.
  Trial real(size_t index, double microseconds, Outcome outcome = Outcome::verified) const {
    return trial_of(problem, candidates.at(index), target, microseconds, outcome);
  }

  Timing timing(int64_t taken, std::string layer, double microseconds) const {
    return {target.gpu, problem.key(), 16, taken, std::move(layer), microseconds, 3, 10, 0};
  }

  std::string make(const std::string& name, const Contents& contents) const {
    Database(folder / name, Access::write).add(contents);
    return folder / name;
  }
};

}  // namespace

TEST_CASE_METHOD(DatabaseCommands, "databases and their text merge in any order to the same outcome") {
  output_of({"db", "export", "-o", folder / "c.tsv", "--db",
             make("c.db", {{real(2, 5), real(0, 0, Outcome::crashed)}, {{target.gpu, 9, "c"}}, {timing(2, "c", 4)}})});
  std::vector<std::string> sources = {
      make("a.db", {{real(0, 1), real(1, 5)}, {{target.gpu, 9, "a"}}, {}, {{"a", stored_cubin}}}),
      make("b.db", {{real(1, 5)}, {{target.gpu, 3, "z"}}, {timing(1, "b", 4)}, {{"b", stored_cubin}}}),
      folder / "c.tsv"};
  const std::string at_once = folder / "at-once.db";
  CHECK_THAT(output_of({"db", "merge", sources[0], sources[1], sources[2], "-o", at_once}), contains("Added 4 trials"));
  const Database expected(at_once, Access::read);
  CHECK(expected.contenders().size() == 2);
  CHECK(expected.cost_weights(target.gpu).weights == "c");
  CHECK(expected.contents().timings.size() == 2);
  CHECK(expected.cubins().size() == 2);

  do {
    const std::string merged = folder / "merged.db";
    fs::remove(merged);
    for (const std::string& source : sources) output_of({"db", "merge", source, "--db", merged});
    CHECK(output_of({"db", "export", "--db", merged}) == to_text(expected.contents()));
    CHECK((Database(merged, Access::read).cubins() == expected.cubins()));
  } while (std::ranges::next_permutation(sources).found);
}

TEST_CASE_METHOD(DatabaseCommands, "the list names the winner that runs, and not a faster one of an older kernel") {
  Trial outdated = real(0, 1);
  outdated.kernel = "older";
  const std::string list = output_of({"db", "list", "--db", make("a.db", {{outdated, real(1, 5)}})});
  CHECK_THAT(list, contains(real(1, 5).tiling + '\n') && !contains(outdated.tiling + '\n'));
}

TEST_CASE_METHOD(DatabaseCommands, "no command's output replaces a database, its journal or its export") {
  const std::string other = make("other.db", {{real(0, 1)}});
  const std::string database = make("tuning", {{real(1, 2)}});
  const std::string text = folder / "results";
  output_of({"db", "export", "--db", database, "-o", text});
  fs::create_symlink(database, folder / "link");
  put_checkpoint(folder / "plain", {weight_tensor("fc.weight", 8, 8)});
  output_of({"pack", folder / "plain", "-o", folder / "packed"});
  const std::string before = file_contents(database) + file_contents(text);

  using Words = std::vector<std::string>;
  for (const std::string& output : Words{database, database + "-journal", folder / "link", text}) {
    for (Words command : {Words{"pack", folder / "plain"}, Words{"unpack", folder / "packed"},
                          Words{"report", "--db", other}, Words{"db", "export", "--db", other}}) {
      if (output == text && command[0] == "db") continue;
      command.insert(command.end(), {"-o", output});
      CHECK_THAT(error_of(1, command), contains(output));
    }
  }
  CHECK((file_contents(database) + file_contents(text) == before));
}

TEST_CASE_METHOD(DatabaseCommands, "a merge with one bad source changes nothing") {
  const std::string good = make("good.db", {{real(0, 1)}});
  const std::string into = make("into.db", {{real(1, 2)}});
  const std::string before = file_contents(into);
  const StoredDatabase bad;
  const std::string complaint = bad.spoil();
  CHECK_THAT(error_of(1, {"db", "merge", good, bad.path, "--db", into}), contains(bad.path) && contains(complaint));
  CHECK_THAT(error_of(1, {"db", "check", "--db", bad.path}), contains(complaint));
  CHECK_THAT(error_of(1, {"db", "prune", "--db", bad.path}), contains(complaint));
  put_file(folder / "bad.tsv", to_text({}) + "trial\n");
  CHECK_THAT(error_of(1, {"db", "merge", good, folder / "bad.tsv", "--db", into}), contains("bad.tsv: line 2"));
  CHECK((file_contents(into) == before));
}

TEST_CASE_METHOD(DatabaseCommands, "the winners' export has each winner and its three closest sound rivals") {
  Trial outdated = real(6, 0.5);
  outdated.kernel = "earlier";
  const std::string path = make("tuning.db", {{outdated, real(0, 1, Outcome::timed), real(0, 1, Outcome::wrong),
                                               real(1, 2, Outcome::timed), real(1, 2.5), real(2, 3, Outcome::timed),
                                               real(3, 4), real(4, 5, Outcome::timed), real(5, 6, Outcome::timed)},
                                              {{target.gpu, 9, "a"}},
                                              {timing(1, "layer", 4)}});
  CHECK(output_of({"db", "export", "--db", path, "--winners"}) ==
        to_text({{real(1, 2.5), real(2, 3, Outcome::timed), real(3, 4), real(4, 5, Outcome::timed)},
                 {{target.gpu, 9, "a"}}}));
  CHECK_THAT(error_of(1, {"db", "export", "--db", path, "-o", path}), contains(path));
}

TEST_CASE_METHOD(DatabaseCommands, "an export replaces an earlier one, but never a database") {
  const std::string source = make("a.db", {{real(0, 1)}});
  const std::string other = make("b.db", {{real(1, 2)}});
  CHECK_THAT(error_of(1, {"db", "export", "--db", source, "-o", other}), contains("not an earlier export"));
  CHECK(Database(other, Access::read).contenders() == std::vector{real(1, 2)});
  for (const std::string& path : {source, other}) output_of({"db", "export", "--db", path, "-o", folder / "text"});
  CHECK(file_contents(folder / "text") == to_text({{real(1, 2)}}));
}

TEST_CASE_METHOD(StoredDatabase, "check finds a damaged cubin, and prune removes it and shrinks the file") {
  CHECK_THAT(output_of({"db", "check", "--db", path}), contains("1 winner") && contains("1 cubin"));
  overwrite(file_contents(path).rfind("ZZZZ"), "Y");
  CHECK_THAT(error_of(1, {"db", "check", "--db", path}), contains("1 damaged cubin"));

  const auto size = fs::file_size(path);
  CHECK_THAT(output_of({"db", "prune", "--db", path}), contains("0 trials and 1 cubin"));
  CHECK(fs::file_size(path) < size);
  CHECK_THAT(output_of({"db", "check", "--db", path}), contains("1 winner") && contains("0 cubins"));
}

TEST_CASE_METHOD(DatabaseCommands, "prune removes only what the runtime would not use, and crashes if asked") {
  Trial outdated = real(0, 1);
  outdated.kernel = "earlier";
  const Trial wrong = real(3, 4, Outcome::wrong);
  const std::string path = make("tuning.db", {{outdated}, {}, {timing(1, "old", 4), timing(2, "new", 5)}});
  const auto after = [&](std::vector<std::string> options) {
    options.insert(options.begin(), {"db", "prune", "--db", path});
    output_of(options);
    return Database(path, Access::read).contents();
  };
  CHECK((after({}) == Contents{{outdated}, {}, {timing(2, "new", 5)}}));

  const std::vector<Trial> current = {real(1, 2), real(2, 3, Outcome::timed), wrong, real(2, 0, Outcome::crashed)};
  make("tuning.db", {current});
  CHECK(after({}).trials == current);
  CHECK(after({"--crashed"}).trials == std::vector{real(1, 2), wrong});
  CHECK_THAT(error_of(1, {"db", "prune", "--db", folder / "typo.db"}), contains("does not exist"));
}

TEST_CASE_METHOD(DatabaseCommands, "the report has the newest timings, winners and rivals, and names stay text") {
  const std::string hostile = "<script>alert(\"&\")</script>";
  const Trial foreign{hostile, hostile, hostile, hostile, "kernel", Outcome::verified, 1};
  const std::string path = make(
      "tuning.db",
      {{real(0, 4), real(1, 7.25, Outcome::timed), foreign}, {}, {timing(1, "up_proj", 8), timing(2, hostile, 4)}});
  output_of({"report", "--db", path, "-o", folder / "report.html"});
  const std::string page = file_contents(folder / "report.html");
  CHECK_THAT(page, contains("256x512 2:4 bf16") && contains("2.50×") && !contains("1.25×") && contains("75%"));
  CHECK_THAT(page, contains(real(0, 0).tiling) && contains("7.25 µs") && contains("<svg"));
  CHECK_THAT(page, !contains("<script") && contains("&#60;script&#62;alert(&#34;&#38;&#34;)"));

  CHECK_THAT(error_of(1, {"report", "--db", make("empty.db", {}), "-o", folder / "none.html"}), contains("nmgen tune"));
  CHECK_FALSE(fs::exists(folder / "none.html"));
}

}  // namespace nmgen::cache_tests
