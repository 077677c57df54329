// inspect on graph files, run as a user runs it.
#include <nlohmann/json.hpp>

#include "tests/support/catch.hpp"
#include "tests/support/nmgen_command.hpp"

namespace {

struct GraphFile {
  explicit GraphFile(std::string_view contents) { put_file(path, contents); }

  TemporaryFolder folder;
  std::string path = folder / "edges.csv";
};

nlohmann::json json_of(const CommandResult& result) {
  CAPTURE(result.err);
  REQUIRE(result.status == 0);
  return nlohmann::json::parse(result.out);
}

void check_refusal(const CommandResult& result, int status, const std::string& message) {
  CHECK(result.status == status);
  CHECK(result.out.empty());
  CHECK_THAT(result.err, contains(message));
}

}  // namespace

TEST_CASE("inspect gives a graph's size and degrees") {
  const GraphFile graph("source,target\n0,1\n3,1\n2,1\n1,2\n3,1\n");
  CHECK(json_of(run_nmgen({"inspect", graph.path, "--json"})) ==
        nlohmann::json{
            {"rows", 4}, {"columns", 4}, {"edges", 4}, {"mean_degree", 1}, {"largest_degree", 3}, {"empty_rows", 2}});
  CHECK(json_of(run_nmgen({"inspect", graph.path, "--undirected", "--json"}))["edges"] == 6);
  CHECK(run_nmgen({"inspect", graph.path}).out ==
        "rows  columns  edges  mean degree  largest degree  empty rows\n"
        "   4        4      4         1.00               3           2\n");
}

TEST_CASE("inspect takes no memory for nodes and entries that a file only names") {
#ifdef __SANITIZE_ADDRESS__
  return skip("the address sanitizer cannot run under a limit on address space");
#endif
  const auto inspect_in_200_megabytes = [](const GraphFile& graph) {
    return run_command({"prlimit", "--as=200000000", nmgen_path(), "inspect", graph.path, "--json"});
  };
  CHECK(json_of(inspect_in_200_megabytes(GraphFile("0 999999999\n999999999 0\n")))["empty_rows"] == 999'999'998);
  const GraphFile boast("%%MatrixMarket matrix coordinate pattern general\n1000000000 1000000000 2000000000\n1 1\n");
  check_refusal(inspect_in_200_megabytes(boast), 1, "ends after 1");
}

TEST_CASE("inspect names the file and line of a graph's fault") {
  const GraphFile graph("0,1\n1,x\n");
  check_refusal(run_nmgen({"inspect", graph.path}), 1, graph.path + ": line 2: the target is 'x'");
  check_refusal(run_nmgen({"inspect", graph.folder / "absent", "--undirected"}), 1, "No such file");
}

TEST_CASE("inspect gives no graph for a file that could hold another") {
  check_refusal(run_nmgen({"inspect", GraphFile("0,1,1\n1,0,0\n1,0,0\n").path}), 1, "adjacency matrix");
  check_refusal(run_nmgen({"inspect", GraphFile("5 4\n1 0\n2 0\n3 0\n4 0\n").path}), 1, "put # before it");
}

TEST_CASE("inspect keeps the options of graphs and models apart") {
  const GraphFile graph("%%MatrixMarket matrix coordinate pattern general\n2 3 0\n");
  check_refusal(run_nmgen({"inspect", graph.path, "--pattern", "2:4"}), 2, "--pattern is for a model");
  check_refusal(run_nmgen({"inspect", "--shape", "8x8", "--undirected"}), 2, "--undirected is for a graph");
  check_refusal(run_nmgen({"inspect", graph.folder.path(), "--undirected"}), 2, "--undirected is for a graph");
  check_refusal(run_nmgen({"inspect", graph.path, "--undirected"}), 1, "only a square one can be made undirected");
}
