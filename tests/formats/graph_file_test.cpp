// Matrix Market files and edge lists, as people save them.
#include "formats/graph/graph_file.hpp"

#include <algorithm>
#include <array>
#include <set>

#include <zlib.h>

#include "formats/graph/lines.hpp"
#include "support/random.hpp"
#include "tests/support/catch.hpp"
#include "tests/support/temporary_folder.hpp"

using namespace nmgen;
using namespace std::string_literals;

namespace {

namespace fs = std::filesystem;
using Faults = std::initializer_list<std::tuple<std::string, std::string>>;

HostGraph graph_of(std::string_view contents, bool undirected = false, const std::string& name = "graph") {
  const TemporaryFolder folder;
  put_file(folder / name, contents);
  return read_graph(folder / name, undirected);
}

void check_faults(Faults faults) {
  for (const auto& [contents, message] : faults) {
    CAPTURE(contents.substr(0, 100));
    CHECK_THROWS_WITH(graph_of(contents), contains("/graph: ") && contains(message));
  }
}

std::string gzipped(std::string_view contents) {
  const TemporaryFolder folder;
  gzFile file = gzopen((folder / "gz").c_str(), "wb");
  gzwrite(file, contents.data(), contents.size());
  gzclose(file);
  return file_contents(folder / "gz");
}

std::string matrix(std::string_view kind, std::string_view rest) {
  return fmt::format("%%MatrixMarket matrix coordinate {}\n{}", kind, rest);
}

}  // namespace

TEST_CASE("an edge list gives its distinct edges, sorted by target and then source") {
  CHECK(graph_of("5 1\n2 1\n1 3\n5 1\n3 3") == HostGraph{6, 6, {2, 5, 1, 3}, {1, 1, 3, 3}});
  CHECK(graph_of("2 1\n1 2\n0 2\n1 1\n", true) == HostGraph{3, 3, {2, 1, 2, 0, 1}, {0, 1, 1, 2, 2}});
}

TEST_CASE("repeated edges can be kept") {
  const TemporaryFolder folder;
  put_file(folder / "graph",
           GENERATE("1 0\n0 1\n1 0\n", "%%MatrixMarket matrix coordinate pattern general\n2 2 3\n1 2\n2 1\n1 2\n"));
  CHECK(read_graph(folder / "graph", false, {}, Repeats::kept) == HostGraph{2, 2, {1, 1, 0}, {0, 0, 1}});
}

TEST_CASE("a self-loop is its own reverse") {
  const TemporaryFolder folder;
  put_file(folder / "graph", "0 0\n0 1\n");
  CHECK(read_graph(folder / "graph", true, {}, Repeats::kept) == HostGraph{2, 2, {0, 1, 0}, {0, 0, 1}});
}

TEST_CASE("a long edge list is sorted whatever its ids, line ends and compression") {
  const int nodes = GENERATE(2, 300, 5000, 1 << 30);
  Random random(nodes);
  std::set<std::pair<int32_t, int32_t>> edges = {{nodes - 1, 0}};
  std::string text = fmt::format("0 {}\n", nodes - 1);
  for (int line = 0; line < 30'000; ++line) {
    const auto [target, source] = *edges.emplace(random.below(nodes), random.below(nodes)).first;
    text += fmt::format("{} {}{}", source, target, std::array{"\n", "\r\n", "\r"}[random.below(3)]);
  }
  HostGraph wanted{nodes, nodes};
  for (const auto& [target, source] : edges) {
    wanted.targets.push_back(target);
    wanted.sources.push_back(source);
  }
  CHECK(graph_of(text) == wanted);
  CHECK(graph_of(gzipped(text)) == wanted);
  CHECK_THROWS_WITH(graph_of(text + "oops"), contains("line 30002: "));
}

TEST_CASE("an edge list is the same however it was saved") {
  const std::string contents = GENERATE(values<std::string>({
      "3\t1\n0\t12\n",
      "  3   1 \n\t0\t\t12\n",
      "3, 1\r\n0, 12\r\n",
      "3;1;0,5\r0;12;1,5\r",
      "3|1\n0,12",
      "\uFEFF3,1\n0,12\n",
      "# a\n% b\n\n3 1 # c\n\"# d, e\"\n0,12 # f\n\n",
      "3 1 {'a': 1, 'b': 2}\n0 12 {}\n",
      "\"3\",\"1\",\"say \"\"a,b\"\"\"\n'0','12',5\"\n",
      ",,\n3,1,\n,,\n\"\",\"\"\n0,12,\n",
      "3.0,1.0\n0.0,+12.\n",
      "3.000000000000000000e+00 1e0\n0.000000000000000000e+00 1.2E+01\n",
      "citing,cited\n3,1\n0,12\n",
      "Table 1\n3,1\n0,12\n",
      "Links from pages to pages\n3 1\n0 12\n",
      "sep=;\nMy graph;\n;\nciting;cited\n3;1\n0;12\n",
      "2024 export,\nSOURCE,TARGET\n3,1\nSOURCE,TARGET\n0,12\n",
      "source,target\n3,1,9\n0,12,9\n",
      "target,source\n1,3\n12,0\n",
      "ToNodeId FromNodeId\n1 3\n12 0\n",
      "Label,\"Source Node\",Weight,Target Node\na b,3,,1\n\"c,d\",0,7,12\n",
      ",source,target\n0,3,1\n1,0,12\n",
      "\ta\tb\n0\t3\t1\n1\t0\t12\n",
      "\"\",\"V1\",\"V2\"\n\"1\",3,1\n\"2\",0,12\n",
      "Unnamed: 0,a,b\n0,3,1\n1,0,12\n",
      ",0,1\n0,3,1\n1,0,12\n",
      "\"to\" \"from\"\n\"1\" 1 3\n\"2\" 12 0\n",
      "   source  target\n0       3       1\n1       0      12\n",
      "\"\",\"0\",\"1\",\"2\"\n0,3,1,0.5\n1,0,12,0.5\n",
      "\t0\t1\n0\t3\t1\n1\t0\t12\n",
      " 0 1 2\n0 3 1 0.5\n1 0 12 0.5\n",
  }));
  CAPTURE(contents);
  CHECK(graph_of(contents) == HostGraph{13, 13, {3, 0}, {1, 12}});
}

TEST_CASE("an indented first edge from 0 to 1 is no header") {
  CHECK(graph_of("\t0\t1\n") == HostGraph{2, 2, {0}, {1}});
  CHECK(graph_of("\t0\t1\n\t2\t0\t7\n") == HostGraph{3, 3, {2, 0}, {0, 1}});
  CHECK(graph_of(" 0  1\n10  0\n") == HostGraph{11, 11, {10, 0}, {0, 1}});
}

TEST_CASE("a header decides the columns, commented or not, among any others") {
  using Table = std::pair<std::string, std::string>;
  const auto [header, rows] = GENERATE(values<Table>({
      {"target,source", "1,3\n12,0\n"},
      {"ToNodeId\tFromNodeId", "1\t3\n12\t0\n"},
      {"DstNId SrcNId Sign", "1 3 -1\n12 0 1\n"},
      {"timestamp,source,target", "3600,3,1\n7200,0,12\n"},
      {"timestamp,source_user,target_user", "3600,3,1\n7200,0,12\n"},
      {"batch,total,user_to,user_from", "5,6,1,3\n7,8,12,0\n"},
      {"when;targetitem;sourceitem", "5;1;3\n7;12;0\n"},
      {"when,to_bank,from_account", "5,1,3\n7,12,0\n"},
      {"date,src,dst", "2024-01-31 10:00,3,1\n2024-02-01 11:00,0,12\n"},
      {"source code target", "3 5 1\n0 7 12\n"},
      {"from relation to", "3 5 1\n0 7 12\n"},
      {"source_type,target_type,source_id,target_id", "5,6,3,1\n7,8,0,12\n"},
      {"source,target,source_idx,target_idx", "a,b,3,1\nc,d,0,12\n"},
      {"from,to,source,target", "1990,1995,3,1\n2000,2005,0,12\n"},
      {"source,from,to", "5,3,1\n7,0,12\n"},
      {"Id,Target,Source,Type,Weight", "5,1,3,Directed,1.0\n7,12,0,Directed,2.0\n"},
      {":END_ID,:START_ID,:TYPE", "1,3,KNOWS\n12,0,KNOWS\n"},
      {"size,receiver,sender", "5,1,3\n7,12,0\n"},
      {"cited\tciting", "1\t3\n12\t0\n"},
      {"n,numeric_id_1,numeric_id_2", "5,3,1\n7,0,12\n"},
      {"t u v", "5 3 1\n7 0 12\n"},
      {"user,item,rating,timestamp", "3,1,5,3600\n0,12,4,7200\n"},
      {"a,b,similarity,note", "3,1,0.5,x\n0,12,1,y\n"},
      {",Unnamed: 0,from,to", "5,5,3,1\n7,7,0,12\n"},
      {"target\t\tsource", "1\t\t3\n12\t0\n"},
  }));
  for (const std::string start : {"", "# ", "#", "% My graph\n% ", "My graph\n\n# "}) {
    const std::string contents = fmt::format("{}{}\n{}{}", start, header, start == "# " ? "# ----\n" : "", rows);
    CAPTURE(contents);
    CHECK(graph_of(contents) == HostGraph{13, 13, {3, 0}, {1, 12}});
  }
}

TEST_CASE("a comment names columns only where it lines up with them") {
  const std::string contents = GENERATE(values<std::string>({
      "# Columns: time, target, source\n# Nodes: 13 Edges: 2\n5 1 3\n7 12 0\n",
      "# target <- source\n1 3\n12 0\n",
      "# target source [weight]\n1 3\n12 0\n",
      "\"# target source\",\n1,3\n12,0\n",
      "#,Source,Target\n5,3,1\n7,0,12\n",
      "#\ttarget\tsource\n1\t3\n12\t0\n",
      "# target,source\n1,3\n# target,source\n12,0\n",
      "# source to target\n3 1 50\n0 12 70\n",
      "# Converted from SNAP to CSV\n3 1 0.5 6 7\n0 12 0.5 8 9\n",
      "# Thanks to Ann from Leeds\n3 1\n0 12\n",
      "# source: users target: items\n3 1 50 60\n0 12 70 80\n",
      "# My graph, from SNAP, to be cited\n3,1,50\n0,12,70\n",
      "# my weighted graph\n3 1 50\n0 12 70\n",
      "Source target list\ntarget,source\n1,3\n12,0\n",
  }));
  CAPTURE(contents);
  CHECK(graph_of(contents) == HostGraph{13, 13, {3, 0}, {1, 12}});
}

TEST_CASE("another form of graph that reads as an edge list is refused by name") {
  const std::string matrix = "seems to be an adjacency matrix";
  const std::string list = "adjacency list";
  const std::string counts = "seems to count the nodes and edges; put # before it";
  const std::string row_numbers = "seems to number the rows";
  const std::string transposed = "a row of sources and a row of targets; transpose it";
  check_faults({{"0,1,1\n1,0,0\n1,0,0\n", matrix},
                {"0 5 2\n3 0 0\n1 7 0\n", matrix},
                {"0.0 0.5 2.0\n0.5 0.0 1.5\n2.0 1.5 0.0\n", matrix},
                {"1 0 1 0\n0 1 1 0\n0 0 1 1\n", matrix},
                {"0,1,2\n0,4,4\n4,0,2\n4,2,0\n", matrix},
                {",0,1,2\n0,0,1,1\n1,1,0,0\n2,1,0,0\n", matrix},
                {"\"\",\"V1\",\"V2\",\"V3\"\n\"1\",0,1,1\n\"2\",1,0,0\n\"3\",1,0,0\n", matrix},
                {";a;b;c\na;0;1;1\nb;1;0;0\nc;1;0;0\n", matrix},
                {"node1,node2,node3\n0,1,1\n1,0,0\n1,0,0\n", matrix},
                {"0 1 2 3\n1 2\n2 0 3\n", list},
                {"# GMT\n0 1\n1 2\n2\n", list},
                {"0 1 2\n1 3\n2 3\n3 0\n", list},
                {"0\n1 0\n2 0\n", list},
                {"0: 1 2\n1: 2\n", list},
                {"source,targets\n0,1,2,3\n1,2\n", list},
                {"0 1 4\n1 0 2\n2 1 3\n3 2 4\n4 0 3\n", list},
                {"# a\n3 5\n0 1\n1 2\n2 0\n1 0\n2 1\n", "line 2: '3 5' " + counts},
                {"5 4\n1 0\n2 0\n3 0\n4 0\n", counts},
                {"4 5\n1 0\n2 0\n3 0\n4 0\n", counts},
                {"3 2\n0 1\n1 0\n1 2\n2 1\n", counts},
                {"4 9\n0 1\n1 2\n1 3\n", counts},
                {"9 7\n1 2 0.5\n4 3 1.5\n", counts},
                {"4 4 2\n1 2\n4 3\n", counts},
                {"4 4 3\n1 2 7\n4 3 7\n4 2 7\n", counts},
                {"nodes edges\n5 4\n1 0\n2 0\n3 0\n4 0\n", counts},
                {"5\n1 0\n2 0\n", "if it counts the nodes or edges"},
                {"0,5,6\n1,7,8\n2,5,8\n", row_numbers},
                {"1 1 0\n2 2 0\n3 3 0\n", row_numbers},
                {"\"7\" 5 6\n\"2\" 7 8\n", row_numbers},
                {"from to\n7 5 6\n2 7 8\n3 5 8\n", row_numbers},
                {"1 9 5\n4 9 6\n5 2 7\n8 2 5\n9 3 1\n10 3 2\n14 1 5\n20 1 6\n", row_numbers},
                {"2,5,8\n0,5,6\n1,7,8\n", row_numbers},
                {"# target,source\n0,5,6\n1,7,8\n2,5,8\n", row_numbers},
                {"# source target\n5 4\n1 0\n2 0\n3 0\n4 0\n", counts},
                {"0,1,2\n5,6,9\n5,7,9\n6,7,8\n", "seems to number the columns"},
                {"0,1\n5.0,6.0\n5.0,7.0\n", "seems to number the columns"},
                {"# source target\n1 2 3 4\n0 0 0 0\n", transposed},
                {"1,2,3,4\n0,0,0,0\n", transposed},
                {"10 10 11 12 13\n11 12 12 10 11\n0.5 0.5 1 2 3\n", transposed},
                {"0,1,2,3\n1,2,3,4\n0,0,0,0\n", transposed},
                {",0,1,2,3\n0,1,2,3,4\n1,0,0,0,0\n", transposed},
                {"source,1,2,3,4\ntarget,0,0,0,0\n", transposed}});
}

TEST_CASE("the other forms are found in long files too") {
  std::string matrix;
  std::string numbered;
  std::string plain;
  for (int row = 0; row < 1200; ++row) {
    for (int column = 0; column < 1200; ++column) matrix += fmt::format("{} ", 1 + (row + 2 * column) % 9);
    matrix += '\n';
    numbered += fmt::format("{},{},{}\n", row, row % 70, row % 31);
    plain += fmt::format("{} {}\n", row % 70, row % 31);
  }
  check_faults({{matrix, "adjacency matrix"},
                {numbered, "number the rows"},
                {"70 1200\n" + plain, "seems to count"},
                {plain + "# target source\n1 2\n", "line 1201: the header '# target source' puts the ids in other"}});
  CHECK(graph_of(numbered + "7,7,7\n").rows == 1200);
}

TEST_CASE("an edge list that only resembles another form is read") {
  using Sample = std::pair<std::string, int>;
  const auto [contents, edges] = GENERATE(values<Sample>({
      {"4 3\n3 2\n2 1\n1 0\n", 4},
      {"0 1\n1 0\n", 2},
      {"0 1 7\n1 2\n1 3 4\n", 3},
      {"0 1 7 1999\n1 2 8 2001\n", 2},
      {"0 1 5\n1 2 7\n2 0 3\n", 3},
      {"0 1 1.0\n1 2 2.0\n2 0 1.0\n", 3},
      {"1,0,3600\n2,0,7200\n3,0,9000\n4,0,9600\n", 4},
      {"% asym positive\n% 3 3 3\n1 2 1 7\n2 3\n3 1 1\n", 3},
      {"source,target,weight\n0,1,1\n1,0,1\n1,1,0\n", 3},
      {"a,b,weight\n0,1,1\n1,2,1\n2,0,3\n", 3},
      {"0,1\n1,2\n2,0\n", 3},
      {"# time,source,target\n3600,1,2\n7200,2,0\n9000,0,1\n", 3},
      {"a,b,weight\n5,9,\n1,2,0.5\n2,0,1.5\n", 3},
      {"source target\n5 4\n1 0\n2 0\n3 0\n4 0\n", 5},
      {"# source target sign\n0 1 1\n1 2 1\n2 3 1\n", 3},
  }));
  CAPTURE(contents);
  CHECK(graph_of(contents).edges() == edges);
}

TEST_CASE("a faulty edge is named by its line and cause") {
  check_faults({{"0 1\n\n2\n", "line 3: the target is missing"},
                {"0,1,5\n2,,5\n", "line 2: the target is missing"},
                {"0\t1\t5\n\t2\t5\n", "line 2: the source is missing"},
                {"0 1\r\n2 x\r\n", "line 2: the target is 'x', which is not a whole number"},
                {"0 1\n1.5 2\n", "line 2: the source is '1.5'"},
                {"0 1\n1.05 2\n", "line 2: the source is '1.05'"},
                {"0;1\n1,0;2,0\n", "line 2: the target is '0;2'"},
                {"0 1\n1 2,345\n", "line 2: the target is '2,345'"},
                {"0;1\n1;2.000\n", "thousands separator"},
                {"0,1\n1.23457E+06,2\n", "lost digits"},
                {"0,1\n#N/A,2\n", "line 2: the source is '#N/A'"},
                {"0,1,\"a\n2,3\n\"\n", "line 1: a quote is left open"},
                {"-1 2\n", "line 1: the source is '-1', which is out of range"},
                {"0 1073741824\n", "from 0 to 1073741823"},
                {"0 99999999999999999999999\n", "out of range"},
                {"0 1\n1 \x1b[2J\n", "'\\x1b[2J'"}});
}

TEST_CASE("a faulty first edge is never taken for a header") {
  check_faults({{"1,x\n1,2\n", "line 1: '1,x' is neither"},
                {"x 1\n1 2\n", "line 1: 'x 1'"},
                {"7\n1 2\n", "line 1: '7'"},
                {",5\n1,2\n", "line 1: ',5'"},
                {"NA,NA\n1,2\n", "line 1: 'NA,NA'"},
                {"a,b\n1,x\n1,2\n", "line 2: '1,x'"},
                {"a,b\nc,d\n1,2\n", "line 2: 'c,d'"},
                {"source,target\nc,d\n1,2\n", "line 2: the source is 'c'"},
                {"alice bob\nbob carol\n", "two whole numbers"}});
}

TEST_CASE("a header that leaves the ids' columns in doubt is refused") {
  check_faults({{"target,other\n1,2\n", "line 1: 'target,other' leaves open which columns"},
                {"target_port,source_port\n1,2\n", "leaves open"},
                {"id,a,b\n0,5,6\n1,7,8\n2,5,8\n", "leaves open"},
                {"\"\",\"X\",\"V1\",\"V2\"\n\"1\",1,5,6\n", "leaves open"},
                {",0,1,2\n0,3,1,7\n", "leaves open"},
                {",parent\n0,3\n1,3\n", "leaves open"},
                {"time,user,item\n9,5,6\n", "leaves open"},
                {"student,class,grade\n9,5,6\n", "leaves open"},
                {"node1,node2,from,to\n1,2,1990,1995\n", "leaves open"},
                {"source,target,source_id,target_id\n1,2,3,4\n", "leaves open"},
                {"# a,b,c\n9,5,6\n", "line 1: '# a,b,c' leaves open"},
                {"# time user item\n9 5 6\n", "leaves open"},
                {"# unix time source target weight\n9 5 6 1\n", "leaves open"},
                {"Target Node Source Node\n5 6\n", "leaves open"},
                {"# source target\n1 2\n# target source\n3 4\n", "line 3: the header"}});
  CHECK(graph_of("id,friend,since\n0,1,9\n1,0,9\n1,2,9\n").edges() == 3);
}

TEST_CASE("a Matrix Market entry leads from its column to its row") {
  const HostGraph wanted{2, 4, {2, 0}, {0, 1}};
  CHECK(graph_of(matrix("pattern general", "% note\n\n2 4 3\n2 1\n1 3\n2 1\n")) == wanted);
  CHECK(graph_of(matrix("integer general", "2 4 2\n2 1 0\n1 3 -4")) == wanted);
  CHECK(graph_of(matrix("real general", " 2\t4  2\r\n2 1 -0.0\r\n\r\n1 3 +1D-400\r\n")) == wanted);
  CHECK(graph_of("% a\n%matrixmarket MATRIX Coordinate Complex General,,\n2,4,2\n2,1,0,1\n1,3,nan,.5\n") == wanted);
  CHECK(graph_of(matrix("pattern general", "3 3 0\n")) == HostGraph{3, 3});
}

TEST_CASE("a stored triangle, or an undirected matrix, is mirrored") {
  const HostGraph wanted{3, 3, {2, 1, 0}, {0, 1, 2}};
  for (const std::string symmetry : {"symmetric", "skew-symmetric", "hermitian"}) {
    CHECK(graph_of(matrix("real " + symmetry, "3 3 2\n3 1 1\n2 2 0\n")) == wanted);
  }
  CHECK(graph_of(matrix("pattern general", "3 3 2\n1 3\n2 2\n"), true) == wanted);
  CHECK_THROWS_WITH(graph_of(matrix("pattern general", "2 3 0\n"), true), contains("2x3") && contains("undirected"));
}

TEST_CASE("a faulty Matrix Market file is refused with its cause") {
  check_faults({{"%%MatrixMarket matrix array real general\n1 1\n5\n", "dense Matrix Market array"},
                {matrix("real", "1 1 0\n"), "line 1: the banner is incomplete"},
                {matrix("octonion general", "1 1 0\n"), "field 'octonion'"},
                {matrix("real upper", "1 1 0\n"), "symmetry 'upper'"},
                {"Title\n" + matrix("real general", "1 1 0\n"), "line 2: only comments may precede"},
                {matrix("real general", "% note\n"), "ends before"},
                {matrix("real general", "2 2\n"), "line 2: the number of entries is missing"},
                {matrix("real symmetric", "2 3 0\n"), "only a square one can be symmetric"},
                {matrix("pattern general", "2 3 1\n3 1\n"), "line 3: the row is '3', which is out of range"},
                {matrix("pattern general", "2 3 1\n1 0\n"), "the column is '0', which is out of range"},
                {matrix("real general", "2 2 1\n1 1\n"), "line 3: a value is missing"},
                {matrix("real general", "2 2 1\n1 1 x\n"), "line 3: the value is 'x'"},
                {matrix("pattern general", "2 2 2\n1 1\n"), "declares 2 entries, but the file ends after 1"},
                {matrix("pattern general", "2 2 1\n1 1\n2 2\n"), "line 4: there are more entries"}});
  CHECK_THROWS_WITH(graph_of("2 2 1\n1 1\n", false, "a.mtx"), contains("banner is missing"));
}

TEST_CASE("a file that holds no graph says what it is") {
  const std::string whole = gzipped("0 1\n1 2\n");
  std::string damaged = whole;
  damaged[whole.size() - 6] ^= 1;
  check_faults({{"", "no edges"},
                {"# note\nsource,target\n", "no edges"},
                {"\xFF\xFE"s + "0\0 \0"s + "1\0"s, "UTF-16"},
                {"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"},
                {whole.substr(0, whole.size() - 1), "cut off"},
                {whole.substr(0, 14), "cut off"},
                {damaged, "damaged"}});
  const TemporaryFolder folder;
  CHECK_THROWS_WITH(read_graph(folder / "absent", false), contains("absent: No such file"));
  CHECK_THROWS_WITH(read_graph(folder.path(), false), contains("Is a directory"));
}

TEST_CASE("reading a graph reports its progress in bytes of the file") {
  std::string edges;
  for (int node = 0; node < 50'000; ++node) edges += fmt::format("{} {}\n", node, node * 7919 % 50'000);
  const std::string contents = GENERATE(false, true) ? gzipped(edges) : edges;
  const TemporaryFolder folder;
  put_file(folder / "graph", contents);
  std::vector<double> shares;
  read_graph(folder / "graph", false, [&](std::string_view, int64_t done, int64_t total) {
    shares.push_back(static_cast<double>(done) / static_cast<double>(total));
  });
  CHECK(std::ranges::is_sorted(shares));
  CHECK(shares.at(0) < 0.5);
  CHECK(shares.back() == 1);
}

TEST_CASE("graph files past the limits are refused") {
  const std::string longest = "0 1 " + std::string(LineReader::max_line_bytes - 4, 'x');
  CHECK(graph_of("1 0\n" + longest + "\n").edges() == 2);
  std::string comments;
  while (comments.size() < 2 * LineReader::bytes_at_any_expansion) comments += "# " + std::string(9999, 'x') + '\n';
  check_faults({{"1 0\n" + longest + "x\n", "line 2: it is longer than the limit"},
                {gzipped(comments), "expands to over 200 times"},
                {matrix("pattern general", "1073741825 1 0\n"), "from 0 to 1073741824"},
                {matrix("pattern general", "9 9 2000000001\n"), "from 0 to 2000000000"}});
}

TEST_CASE("a damaged graph file gives a valid graph or an error") {
  const std::string original = GENERATE("Title\n,source,\"target\"\n0,3,1.0\n# c\n1,0,12,\"a\"\n"s,
                                        matrix("real symmetric", "3 3 2\n3 1 1\n2 2 0\n"));
  const std::string letters = "019 \t,;\"'#%.e-\r\n\0\xff"s;
  Random random(1);
  for (int trial = 0; trial < 500; ++trial) {
    std::string text = original;
    for (int edit = 0; edit < 2; ++edit) {
      text.replace(random.below(std::ssize(text)), random.below(4), 1, letters[random.below(std::ssize(letters))]);
    }
    CAPTURE(text);
    try {
      const HostGraph graph = graph_of(text);
      CHECK(std::ranges::all_of(graph.targets, [&](int32_t row) { return row >= 0 && row < graph.rows; }));
      CHECK(std::ranges::all_of(graph.sources, [&](int32_t column) { return column >= 0 && column < graph.columns; }));
    } catch (const Error& error) {
      CHECK_THAT(error.what(), contains("/graph: "));
    }
  }
}

TEST_CASE("graphs are told from models by name, and else by content") {
  const TemporaryFolder folder;
  const auto is_graph = [&](const std::string& name, const std::string& contents) {
    put_file(folder / name, contents);
    return is_graph_file(folder / name);
  };
  CHECK(is_graph("out.karate", "0 1\n"));
  CHECK(is_graph("zipped", gzipped("0 1\n")));
  CHECK(is_graph("sheet.XLSX", "PK\3\4\0"s));
  CHECK_FALSE(is_graph("config.json", "oops"));
  CHECK_FALSE(is_graph("model.safetensors", "version https://git-lfs"));
  CHECK_FALSE(is_graph("model.pt", "0 1\n"));
  CHECK_FALSE(is_graph("pickle", "PK\3\4\0"s));
  CHECK_FALSE(is_graph("blob", "\x1F\x8B\0\0\0\0\0\0{"s));
  CHECK_FALSE(is_graph("model.gguf", "GGUF\3\0\0\0"s));
  CHECK_FALSE(is_graph_file(folder.path()));
  CHECK_FALSE(is_graph_file(""));
}

TEST_CASE("published graphs have their published sizes") {
  const fs::path data = NMGEN_SOURCE_DIR "/../shared/data";
  if (!fs::exists(data / "graph-files")) return skip("the folder of published graphs is absent");
  const std::vector<std::tuple<std::string, int64_t, int64_t, int64_t>> sizes = {
      {"graph-files/karate.mtx", 34, 34, 156},
      {"graph-files/jagmesh7.mtx", 1138, 1138, 7450},
      {"graph-files/west0067.mtx", 67, 67, 294},
      {"graph-files/lp_afiro.mtx", 27, 51, 102},
      {"graph-files/zenios.mtx", 2873, 2873, 27191},
      {"graph-files/C-elegans-frontal.txt", 131, 131, 764},
      {"graph-files/tvshow_edges.csv", 3892, 3892, 17262},
      {"graph-files/MUTAG_A.txt", 3372, 3372, 7442},  // Its ids start at 1.
      {"graphs/nci1.mtx.gz", 122747, 122747, 265506},
      {"graphs/cornell5.mtx.gz", 18660, 18660, 1581554}};
  for (const auto& [name, rows, columns, edges] : sizes) {
    CAPTURE(name);
    const HostGraph graph = read_graph(data / name, false);
    CHECK(std::vector{graph.rows, graph.columns, graph.edges()} == std::vector{rows, columns, edges});
  }
}
