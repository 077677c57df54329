// The command line. CLI11 is slow to compile, so it stays in this file: each command is a struct of options and a
// function elsewhere.
#include <algorithm>
#include <cstdio>
#include <iostream>
#include <memory>

#include <CLI/CLI.hpp>

#include "formats/graph/graph_file.hpp"
#include "formats/weight/linear_spec.hpp"
#include "support/errors.hpp"
#include "tools/cli/compile.hpp"
#include "tools/cli/database_commands.hpp"
#include "tools/cli/doctor.hpp"
#include "tools/cli/inspect.hpp"
#include "tools/cli/pack.hpp"
#include "tools/cli/report.hpp"
#include "tools/cli/terminal.hpp"
#include "tools/cli/tune.hpp"

namespace nmgen {
namespace {

constexpr int failure_status = 1;
constexpr int usage_status = 2;

constexpr const char* pattern_help =
    "N:M, N:M/VxB, a share of zeros as in 60%, unstructured or dense, in place of the weights' own, or of 2:4 if there "
    "are none";

/// Adds an option whose every value goes to `take`. If that throws, the usage is wrong.
CLI::Option* add_parsed(CLI::App& command, const std::string& name, const std::string& value_name,
                        const std::string& help, const std::function<void(const std::string&)>& take) {
  const auto take_all = [name, take](const CLI::results_t& texts) {
    try {
      for (const std::string& text : texts) take(text);
    } catch (const Error& error) {
      throw CLI::ValidationError(name, error.what());
    }
    return true;
  };
  return command.add_option(name, take_all, help)->type_name(value_name);
}

CLI::Option* add_path(CLI::App& command, const std::string& name, const std::string& help,
                      std::filesystem::path& path) {
  return add_parsed(command, name, name.starts_with('-') ? "PATH" : "", help, [&path](const std::string& text) {
    if (text.empty()) fail("the path is empty");
    path = text;
  });
}

void add_pattern(CLI::App& command, ModelChoice& model, const std::string& help) {
  add_parsed(command, "--pattern", "PATTERN", help,
             [&](const std::string& text) { model.pattern = Pattern::parse(text); });
}

/// The options that choose and change a model's layers, but for their pattern.
void add_layer_options(CLI::App& command, ModelChoice& model) {
  add_parsed(command, "--dtype", "DTYPE", "fp32, fp16 or bf16, in place of the layers' own",
             [&](const std::string& text) { model.dtype = parse_dtype(text); });
  add_parsed(command, "--quant", "[GLOB=]QUANT",
             Quant::preset_names() +
                 ", with any options after commas, as in w4a16,group=64,zero-points; may be repeated, and the last "
                 "glob to match a layer wins",
             [&](const std::string& text) {
               const QuantRule rule = split_rule(text);
               Quant::parse(rule.value, DType::bf16);  // Every quant suits this dtype, so only wrong text fails here.
               if (rule.is_default()) {
                 model.quant = rule.value;
               } else {
                 model.quant_rules.push_back(rule);
               }
             })
      ->take_all();
  add_parsed(command, "--head", "QUANT", "Also take the output head, with this quant and no pruning",
             [&](const std::string& text) {
               model.head = text;
               model.for_head();  // Wrong text fails here.
             });
  add_parsed(command, "--only", "GLOB", "Take just these layers, even an embedding or a head; may be repeated",
             [&](const std::string& glob) { model.only.push_back(glob); })
      ->take_all();
  add_parsed(command, "--skip", "GLOB", "Leave these layers out; may be repeated", [&](const std::string& glob) {
    model.skip.push_back(glob);
  })->take_all();
}

/// MODEL or `--shape`, with the layer options, for a command that needs only the layers' shapes and types.
void add_model(CLI::App& command, ModelChoice& model) {
  CLI::App& source = *command.add_option_group("Model")->require_option(1);
  add_path(source, "MODEL", "A checkpoint file or folder, a packed model, or a config.json", model.path);
  add_parsed(source, "--shape", "NxK", "A layer of N outputs and K inputs, in bf16; may be repeated",
             [&](const std::string& text) { model.shapes.push_back(Shape::parse(text)); })
      ->take_all();
  add_layer_options(command, model);
  command.get_option("--head")->excludes(command.get_option("--shape"));
  command
      .add_flag_function(
          "--fuse,!--no-fuse", [&](int64_t votes) { model.fuse = votes > 0; },
          "Join query, key and value, and gate and up, in any architecture or in none")
      ->excludes(command.get_option("--shape"));
}

using OptionNames = std::vector<const char*>;

/// Lets the MODEL of `add_model` be a graph file, and keeps the options of each from the other.
void allow_graph(CLI::App& command, const std::filesystem::path& path, bool& undirected, OptionNames for_model,
                 OptionNames for_graph = {}) {
  CLI::Option& source = *command.get_option("MODEL");
  source.description(source.get_description() + "; or a graph, as Matrix Market or an edge list");
  command.add_flag("--undirected", undirected, "Give each edge of a graph both directions");
  for_model.insert(for_model.end(), {"--pattern", "--quant", "--head", "--only", "--skip", "--fuse"});
  for_graph.push_back("--undirected");
  command.parse_complete_callback([&command, &path, for_model, for_graph] {
    if (!path.empty() && !std::filesystem::exists(path)) return;  // Reading it says so.
    for (const char* name : {"--top-k", "--masks"}) {
      const CLI::Option* subject = command.get_option_no_throw(name);
      if (subject != nullptr && !subject->empty()) return;  // It says itself what it excludes.
    }
    const bool is_graph = is_graph_file(path);
    for (const char* name : is_graph ? for_model : for_graph) {
      const CLI::Option* option = command.get_option_no_throw(name);
      if (option == nullptr || option->empty()) continue;
      throw CLI::ValidationError(is_graph
                                     ? fmt::format("{} is for a model, and {} is a graph file", name, path.string())
                                     : fmt::format("{} is for a graph file, not for a model", name));
    }
  });
}

/// Lets a command take a graph, and the attention to run over it.
void add_attention(CLI::App& command, ProblemOptions& options) {
  GraphChoice& graph = options.graph;
  allow_graph(command, options.model.path, graph.undirected,
              {"--batch", "--activation", "--permute", "--exact-fp32", "--fast-fp32", "--tp", "--warm", "--verify"},
              {"--heads", "--head-dim", "--bias", "--edge-features", "--dropout", "--pass", "--score", "--self-loops",
               "--return-weights", "--repeats", "--edge-dim"});
  command.add_option("--heads", graph.heads, "Heads of attention")
      ->capture_default_str()
      ->check(CLI::Range(1, most_heads).description(""));
  command.add_option("--head-dim", graph.head_dim, "Features of each head")
      ->capture_default_str()
      ->check(CLI::Range(1, most_head_features).description(""));
  add_parsed(command, "--score", "SCORE", "How attention scores an edge: dot, gat or gatv2",
             [&](const std::string& text) { graph.score = parse_score(text); });
  command.add_flag("--self-loops", graph.self_loops, "Attention gives each node an edge from itself");
  command.add_flag("--return-weights", graph.weights, "Attention also gives each edge's weight");
  command.add_flag("--repeats", graph.repeats, "An edge that the graph repeats counts each time");
  command.add_flag("--bias", graph.bias, "Attention has a bias for each edge and head");
  command.add_flag("--edge-features", graph.edge_features,
                   "Attention adds edge features to its keys, and with dot to its values");
  command.add_option("--edge-dim", graph.edge_dim, "Features of each edge, which gatv2 projects")
      ->check(CLI::PositiveNumber.description(""));
  command.add_flag("--dropout", graph.dropout, "Attention drops some edges");
  add_parsed(command, "--pass", "PASS", "forward, backward or both", [&](const std::string& text) {
    std::erase_if(graph.passes, [&](Pass pass) { return text != "both" && text != name_of(pass); });
    if (graph.passes.empty()) fail("'{}' is not forward, backward or both", text);
  });
}

/// Lets each `--shape` be a layer of experts.
void add_experts(CLI::App& command, ExpertsChoice& experts) {
  const auto add_count = [&](const char* name, int& count, const char* help) {
    return command.add_option(name, count, help)->type_name("N")->check(CLI::Range(1, 1 << 20).description(""));
  };
  CLI::Option* count = add_count("--experts", experts.count, "Each --shape is WIDTHxHIDDEN of a layer of N experts");
  count->needs("--shape")->excludes("--gated")->excludes("--tp")->excludes("--exact-fp32")->excludes("--fast-fp32");
  count->needs(add_count("--active", experts.active, "The experts that each token has")->needs(count));
  add_count("--total-experts", experts.total, "The router's, with expert parallelism")->needs(count);
  command.add_flag("--ungated", experts.ungated, "The experts have no gate")->needs(count);
  command.add_flag("--skewed", experts.skewed, "A tenth of the experts get half of the tokens");
}

/// Lets a command that has `add_attention` and `add_experts` take top-k attention in place of a model.
void add_top_k(CLI::App& command, TopKChoice& top_k) {
  const auto add_count = [](CLI::App& to, const char* name, int& count, const char* help) {
    return to.add_option(name, count, help)->type_name("N")->check(CLI::Range(1, 1 << 30).description(""));
  };
  CLI::Option* slots = add_count(*command.get_option_group("Model"), "--top-k", top_k.slots,
                                 "Attention in which each query brings the ids of N keys");
  add_count(command, "--kv-heads", top_k.kv_heads, "Heads of k and v, if fewer than those of q")->needs(slots);
  add_count(command, "--id-heads", top_k.id_heads, "Heads of the ids, if not those of k")->needs(slots);
  for (const char* name : {"--pattern",        "--quant",   "--head",          "--only",      "--skip",  "--fuse",
                           "--activation",     "--permute", "--exact-fp32",    "--fast-fp32", "--tp",    "--skewed",
                           "--undirected",     "--bias",    "--edge-features", "--dropout",   "--score", "--self-loops",
                           "--return-weights", "--repeats", "--edge-dim"}) {
    slots->excludes(command.get_option(name));
  }
}

/// Lets a command that has `add_attention` take attention over masks in place of a model.
void add_masks(CLI::App& command, MasksChoice& masks) {
  CLI::App& source = *command.get_option_group("Model");
  CLI::Option* chosen = source.add_flag("--masks", masks.is_chosen, "Attention over block masks and windows");
  command.add_flag("--quantised", masks.quantised, "Attention over masks is in 8 bits")
      ->needs(chosen)
      ->excludes("--bias")
      ->excludes("--dropout");
  command.add_option("--mask-kind", masks.kind, "Just one kind of mask, as in 16,uneven,halved")
      ->type_name("KIND")
      ->needs(chosen);
  source.callback([&command, chosen] {
    static constexpr std::array taken = {"--masks", "--mask-kind", "--quantised", "--head-dim", "--dtype",  "--pass",
                                         "--bias",  "--dropout",   "--db",        "--trials",   "--budget", "--shard",
                                         "--gpu",   "--arch",      "--driver",    "--tune",     "--json"};
    for (const CLI::Option* option : command.get_options()) {
      if (chosen->empty() || option->empty() || std::ranges::find(taken, option->get_name()) != taken.end()) continue;
      throw CLI::ExcludesError(option->get_name(), "--masks");
    }
  });
}

void add_database(CLI::App& command, std::filesystem::path& path) {
  add_path(command, "--db", "The tuning database, in place of $NMGEN_DB or the one in your cache folder", path);
}

void add_problems(CLI::App& command, ProblemOptions& options, const std::string& batch_help) {
  add_model(command, options.model);
  add_parsed(command, "--pattern", "P,P...", std::string(pattern_help) + "; every layer is taken under each",
             [&](const std::string& text) {
               const Pattern pattern = Pattern::parse(text);
               if (std::ranges::count(options.patterns, pattern) == 0) options.patterns.push_back(pattern);
             })
      ->delimiter(',')
      ->take_all();
  command.add_option("--batch", options.batches, batch_help)
      ->type_name("M,M...")
      ->delimiter(',')
      ->allow_extra_args(false)
      ->check(CLI::Range(int64_t{1}, int64_t{1} << 24).description(""));
  add_parsed(command, "--activation", "NAME", "none, relu, gelu, gelu_tanh or silu",
             [&](const std::string& text) { options.epilogue.activation = parse_activation(text); });
  command.add_flag("--gated", options.epilogue.gated, "Each --shape is a gate and its up projection together")
      ->needs(command.get_option("--shape"));
  command.add_flag("--permute", options.model.permuted, "The layers reorder x, as those from `pack --permute` do");
  command.add_flag_callback(
      "--exact-fp32", [&] { options.fp32 = Fp32Products::exact; },
      "fp32 layers multiply in true fp32, never on the tensor cores");
  command
      .add_flag_callback(
          "--fast-fp32", [&] { options.fp32 = Fp32Products::fast; },
          "fp32 layers may use three bf16 products, for an error of 1e-5")
      ->excludes("--exact-fp32");
  command.add_option("--tp", options.model.gpus, "Take the layers as vLLM runs them on N tensor-parallel GPUs")
      ->type_name("N")
      ->check(CLI::Range(1, 1 << 10).description(""));
  command.add_flag("--lora", options.model.lora, "vLLM serves LoRA adapters, so the activation runs apart")
      ->needs("--tp");
  command.add_flag("--expert-parallel", options.model.expert_parallel, "Each of those GPUs holds whole experts")
      ->needs("--tp");
  add_database(command, options.database);
}

CLI::Option* add_trials(CLI::App& command, int& max_trials) {
  return command.add_option("--trials", max_trials, "The most candidates to time for each problem")
      ->capture_default_str()
      ->check(CLI::Range(1, 1 << 20).description(""));
}

void add_target(CLI::App& command, Target& target) {
  CLI::App& choice = *command.add_option_group("GPU")->require_option(1);
  add_parsed(choice, "--gpu", "NAME", "A model, such as H100",
             [&](const std::string& text) { target = Target::named(text); });
  add_parsed(choice, "--arch", "ARCH", "The commonest model of an architecture, such as sm_90",
             [&](const std::string& text) { target = Target::of_arch(text); });
}

/// Adds a command that fills its options in `declare`, and then calls `run`.
template <class Options>
void add_command(CLI::App& app, const std::string& name, const std::string& help, void (*declare)(CLI::App&, Options&),
                 void (*run)(const Options&)) {
  CLI::App& command = *app.add_subcommand(name, help);
  const auto options = std::make_shared<Options>();
  declare(command, *options);
  command.callback([options, run] { run(*options); });
}

void declare_inspect(CLI::App& command, InspectOptions& options) {
  add_model(command, options.model);
  add_pattern(command, options.model, pattern_help);
  allow_graph(command, options.model.path, options.undirected, {"--dtype"});
  command.add_flag("--json", options.json, "Print JSON");
}

void declare_pack(CLI::App& command, PackOptions& options) {
  add_path(command, "MODEL", "A safetensors file, or a model's folder", options.model.path)->required();
  add_path(command, "-o,--output", "The packed file or folder", options.output)->required();
  add_parsed(
      command, "--prune", "[GLOB=]PATTERN",
      "Remove the smallest weights to reach N:M, N:M/VxB or a share of zeros as in 60%; may be repeated, and the last "
      "glob to match a layer wins",
      [&](const std::string& text) {
        const auto [pattern, glob] = split_rule(text);
        options.prune.push_back({Pattern::parse(pattern), glob});
      })
      ->take_all();
  command
      .add_flag("--permute", options.permute, "First reorder each layer's input channels so that pruning keeps more")
      ->needs(command.get_option("--prune"));
  add_pattern(command, options.model, "Store the weights under this pattern, and refuse those that break it");
  add_layer_options(command, options.model);
  command
      .add_option("--input-scale", options.input_scale,
                  "For a static quant: the largest |x|, divided by 127 for int8 or 448 for fp8")
      ->type_name("SCALE")
      ->needs(command.get_option("--quant"));
}

void declare_unpack(CLI::App& command, UnpackOptions& options) {
  add_path(command, "PACKED", "A packed, masked, compressed or quantised file or folder", options.packed)->required();
  add_path(command, "-o,--output", "The checkpoint file or folder", options.output)->required();
}

void declare_tune(CLI::App& command, TuneOptions& options) {
  add_problems(command, options.problems, "Only the buckets of these batch sizes");
  add_attention(command, options.problems);
  add_experts(command, options.problems.experts);
  add_top_k(command, options.problems.top_k);
  add_trials(command, options.max_trials);
  command.add_option("--budget", options.budget_seconds, "Stop after this long, with the best so far")
      ->type_name("SECONDS")
      ->check(CLI::Range(0.001, 1e9).description(""));
  add_parsed(command, "--shard", "I/N|auto", "Tune only part I of N, from 0; auto asks torchrun or Slurm",
             [&](const std::string& text) { options.shard = Shard::parse(text); });
  add_masks(command, options.problems.masks);
}

void declare_compile(CLI::App& command, CompileOptions& options) {
  add_problems(command, options.problems, "Only the buckets of these batch sizes");
  add_attention(command, options.problems);
  add_experts(command, options.problems.experts);
  add_top_k(command, options.problems.top_k);
  add_target(command, options.target);
  command
      .add_option("--driver", options.driver, "12 or 13: the version of CUDA that the oldest driver to serve supports")
      ->type_name("CUDA")
      ->check(CLI::Range(12, 13).description(""));
  command.add_flag("--json", options.json, "Print JSON");
  add_masks(command, options.problems.masks);
}

void declare_emit(CLI::App& command, CompileOptions& options) {
  add_problems(command, options.problems, "The batch size");
  command.get_option("--batch")->required()->delimiter('\0')->expected(1)->multi_option_policy(
      CLI::MultiOptionPolicy::Throw);
  add_experts(command, options.problems.experts);
  add_target(command, options.target);
}

void declare_bench(CLI::App& command, BenchOptions& options) {
  add_problems(command, options.problems, "Batch sizes, in place of 1,16,256");
  add_attention(command, options.problems);
  add_experts(command, options.problems.experts);
  add_top_k(command, options.problems.top_k);
  CLI::Option* tune = command.add_flag("--tune", options.tune, "First tune what is to be timed, and store the winners");
  add_trials(command, options.max_trials)->needs(tune);
  command.add_flag("--warm", options.warm, "Leave the weights in L2 from one launch to the next")
      ->excludes(command.get_option("--top-k"));
  command.add_flag("--verify", options.verify, "Also check every layer of a packed model with its own weights")
      ->excludes(command.get_option("--shape"))
      ->excludes(command.get_option("--top-k"))
      ->excludes(command.get_option("--tp"));
  command.add_flag("--json", options.json, "Print JSON");
  add_masks(command, options.problems.masks);
}

void declare_database_list(CLI::App& command, DatabaseListOptions& options) {
  add_database(command, options.database);
  command.add_flag("--json", options.json, "Print JSON");
}

void declare_database_merge(CLI::App& command, DatabaseMergeOptions& options) {
  add_parsed(command, "FILE", "", "Databases, or text from `db export`",
             [&](const std::string& text) { options.sources.emplace_back(text); })
      ->required()
      ->expected(1, -1)
      ->allow_extra_args();
  add_path(command, "-o,--db", "The database to add them to, in place of $NMGEN_DB or the one in your cache folder",
           options.database);
}

void declare_database_export(CLI::App& command, DatabaseExportOptions& options) {
  add_database(command, options.database);
  add_path(command, "-o,--output", "The text file, in place of stdout", options.output);
  command.add_flag("--winners", options.winners, "Only winners, their closest rivals and the cost weights");
}

void declare_database_check(CLI::App& command, DatabaseCheckOptions& options) {
  add_database(command, options.database);
}

void declare_database_prune(CLI::App& command, DatabasePruneOptions& options) {
  add_database(command, options.database);
  command.add_flag("--crashed", options.crashed, "Also forget crashes, so that those candidates are tried again");
}

void declare_report(CLI::App& command, ReportOptions& options) {
  add_database(command, options.database);
  add_path(command, "-o,--output", "The HTML file", options.output)->required();
}

void declare_doctor(CLI::App& command, DoctorOptions& options) { add_database(command, options.database); }

int run(int argc, char** argv) {
  CLI::App app("Makes pruned models run faster than dense ones, with GPU kernels written for each layer.", "nmgen");
  app.set_version_flag("--version", "nmgen " NMGEN_VERSION);
  app.require_subcommand(0, 1);
  add_command(app, "inspect", "List a model's layers and what packing gains, or describe a graph", declare_inspect,
              run_inspect);
  add_command(app, "pack", "Store a checkpoint's sparse layers without their zeros, and quantise them", declare_pack,
              run_pack);
  // The Python package's entry point takes this command itself, and starts this program for the others.
  app.add_subcommand("compress", "Prune and quantise a language model with the least loss on a text, and measure it")
      ->prefix_command()
      ->callback([] { fail("compress needs PyTorch; run the nmgen command that comes with the Python package"); });
  add_command(app, "unpack", "Turn a packed or quantised model into an ordinary checkpoint", declare_unpack,
              run_unpack);
  add_command(app, "tune", "Find and store the fastest kernel for each layer and batch size, or for a graph",
              declare_tune, run_tune);
  add_command(app, "compile", "Store the kernels that a model or a graph needs, with no GPU", declare_compile,
              run_compile);
  add_command(app, "emit", "Print the source of each kind of layer, at one batch size", declare_emit, run_emit);
  add_command(app, "bench",
              "Time a model's layers beside cuBLAS, cuSPARSELt and the memory floor, or a graph's attention",
              declare_bench, run_bench);
  CLI::App& database = *app.add_subcommand("db", "Look at, merge or tidy tuning databases")->require_subcommand(1);
  add_command(database, "list", "List the winners", declare_database_list, run_database_list);
  add_command(database, "merge", "Add the contents of other databases", declare_database_merge, run_database_merge);
  add_command(database, "export", "Write all but the cubins as text", declare_database_export, run_database_export);
  add_command(database, "check", "Look for damage", declare_database_check, run_database_check);
  add_command(database, "prune", "Remove what is outdated, damaged or over the size limit", declare_database_prune,
              run_database_prune);
  add_command(app, "report", "Write a web page of what was tuned and timed", declare_report, run_report);
  add_command(app, "doctor", "Check the driver, the compiler and the database", declare_doctor, run_doctor);
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : usage_status;
  }
  if (app.get_subcommands().empty()) {
    std::fputs(app.help().c_str(), stderr);
    return usage_status;
  }
  if (std::fflush(stdout) != 0) fail("cannot write the results to stdout");
  return 0;
}

void print_message(std::string_view kind, std::string_view message) {
  ProgressBar::clear();
  std::cerr << fmt::format("nmgen: {}: {}\n", kind, message);
}

}  // namespace
}  // namespace nmgen

int main(int argc, char** argv) {
  try {
    nmgen::set_warning_handler([](std::string_view message) { nmgen::print_message("warning", message); });
    return nmgen::run(argc, argv);
  } catch (const std::exception& error) {
    nmgen::print_message("error", error.what());
    return nmgen::failure_status;
  }
}
