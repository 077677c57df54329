#include "tools/cli/pack.hpp"

#include <algorithm>
#include <array>
#include <atomic>
#include <csignal>

#include "support/errors.hpp"
#include "tools/cli/database_commands.hpp"
#include "tools/cli/inspect.hpp"
#include "tools/cli/terminal.hpp"

namespace nmgen {
namespace {

std::atomic<int> received = 0;

/// While it lives, Ctrl-C, a hang-up or SIGTERM makes work stop at its next report of progress, with an exception, so
/// that it removes what it has written. Its destructor then ends the process by that signal. A second one of the same
/// kind ends it at once.
class DeferredInterruption {
 public:
  DeferredInterruption() {
    for (size_t i = 0; i < signals.size(); ++i) {
      struct sigaction action {};
      action.sa_handler = [](int signal) { received = signal; };
      action.sa_flags = SA_RESTART | SA_RESETHAND;
      // Past a limit on the size of files, the write then fails as it does on a full disk.
      if (signals[i] == SIGXFSZ) action.sa_handler = SIG_IGN;
      sigaction(signals[i], nullptr, &previous_[i]);
      if (previous_[i].sa_handler != SIG_IGN) sigaction(signals[i], &action, nullptr);  // As under nohup.
    }
  }

  ~DeferredInterruption() {
    for (size_t i = 0; i < signals.size(); ++i) sigaction(signals[i], &previous_[i], nullptr);
    if (received != 0) std::raise(received);
  }

  DeferredInterruption(const DeferredInterruption&) = delete;
  DeferredInterruption& operator=(const DeferredInterruption&) = delete;

 private:
  static constexpr std::array signals = {SIGINT, SIGTERM, SIGHUP, SIGXFSZ};

  std::array<struct sigaction, signals.size()> previous_{};
};

/// Returns `work(progress)`. A signal stops it at its next report.
template <class Work>
auto interruptibly(Work work) {
  const DeferredInterruption interruption;
  ProgressBar bar;
  return work([show = bar.callback()](std::string_view stage, int64_t done, int64_t total) {
    if (received != 0) fail("interrupted");
    show(stage, done, total);
  });
}

void print_summary(std::string_view action, const std::filesystem::path& output, const WriteSummary& summary) {
  for (const auto& [path, reason] : summary.files_left_out)
    warn(fmt::format("not copied: {} ({})", path.string(), reason));
  fmt::print("{} into {}: {} of tensors became {}.\n", action, output.string(), size_text(summary.input_bytes),
             size_text(summary.output_bytes));
}

std::string percent(double fraction) { return fmt::format("{:.2f}%", 100 * fraction); }

void print_pruned(const std::vector<LayerReport>& layers) {
  Table table({{"pruned"}, {"weights removed", right}, {"error", right}});
  const auto add_row = [&](const std::string& name, const PruneLoss& loss) {
    table.add_row({name, percent(loss.share_removed()), percent(loss.relative())});
  };
  PruneLoss total;
  for (const LayerReport& layer : layers) {
    if (!layer.pruning) continue;
    add_row(layer.name, *layer.pruning);
    total.add(*layer.pruning);
  }
  add_row("total", total);
  fmt::print(
      "{}\nWeights removed are a share of those that were not zero. Error is the change that pruning made to a "
      "weight,\n"
      "relative to it in the Frobenius norm.\n\n",
      table.text());
}

void print_large_pruning(const std::vector<LayerReport>& layers) {
  const int64_t count = std::ranges::count_if(
      layers, [](const LayerReport& layer) { return layer.pruning && layer.pruning->is_large(); });
  if (count == 0) return;
  fmt::print(
      "Pruning changed {} by {:.0f}% or more. The model's answers will change, and may be far worse: measure its\n"
      "accuracy before you use it.\n",
      counted(count, "layer"), 100 * PruneLoss::large_error);
}

void print_losses(const std::vector<LayerReport>& layers) {
  Table table({{"quantised"}, {"loss", right}});
  for (const LayerReport& layer : layers) {
    if (layer.quantising) table.add_row({layer.name, percent(layer.quantising->relative())});
  }
  fmt::print("{}\nLoss is the change that rounding made to a weight, relative to it in the Frobenius norm.\n",
             table.text());
}

void print_kept(const std::vector<LayerReport>& layers) {
  Table table({{"magnitude kept"}, {"unpermuted", right}, {"permuted", right}});
  for (const LayerReport& layer : layers) {
    if (const auto& kept = layer.permuting)
      table.add_row({layer.name, percent(kept->unpermuted), percent(kept->permuted)});
  }
  fmt::print("{}\n", table.text());
}

}  // namespace

void run_pack(const PackOptions& options) {
  refuse_to_replace_results(options.output);
  const PackReport report = interruptibly([&](const Progress& progress) { return pack_model(options, progress); });
  const auto any_has = [&](auto step) {
    return std::ranges::any_of(report.layers, [&](const LayerReport& layer) { return (layer.*step).has_value(); });
  };
  fmt::print("{}\n", survey_text(report.survey));
  if (any_has(&LayerReport::permuting)) print_kept(report.layers);
  if (any_has(&LayerReport::pruning)) print_pruned(report.layers);
  if (any_has(&LayerReport::quantising)) print_losses(report.layers);
  print_summary(
      (options.prune.empty() ? "Packed " : "Pruned and packed ") + counted(std::ssize(report.layers), "layer"),
      options.output, report.summary);
  print_large_pruning(report.layers);
}

void run_unpack(const UnpackOptions& options) {
  refuse_to_replace_results(options.output);
  const WriteSummary summary =
      interruptibly([&](const Progress& progress) { return unpack_model(options.packed, options.output, progress); });
  print_summary("Unpacked", options.output, summary);
}

}  // namespace nmgen
