// What the commands do with files past the limits, and when they are stopped.
#include <csignal>
#include <thread>

#include <fmt/core.h>
#include <spawn.h>
#include <unistd.h>

#include "models/architectures/architectures.hpp"
#include "models/checkpoint/checkpoint.hpp"
#include "support/json.hpp"
#include "tests/support/catch.hpp"
#include "tests/support/checkpoints.hpp"
#include "tests/support/nmgen_command.hpp"

using namespace nmgen;
namespace fs = std::filesystem;

namespace {

std::string repeated(const std::string& text, int64_t count) {
  std::string whole;
  whole.reserve(text.size() * count);
  for (int64_t i = 0; i < count; ++i) whole += text;
  return whole;
}

std::string with_length(const std::string& header, uint64_t length = 0) {
  length = std::max<uint64_t>(length, header.size());
  return std::string(reinterpret_cast<const char*>(&length), sizeof(length)) + header;
}

/// Packing a model that is mostly a hole in its file, which takes no disk and some seconds.
struct LongJob {
  LongJob() {
    std::vector<TensorInfo> tensors(64, {"", "BF16", {4096, 4096}});
    for (size_t i = 0; i < tensors.size(); ++i) tensors[i].name = fmt::format("layers.{}.fc.weight", i);
    const SafetensorsWriter writer(model, tensors, {});
    writer.write("layers.9.fc.weight", tensors[0].size_in_bytes() - 1, std::vector{std::byte{0}});  // The last.
  }

  int64_t file_count() const { return std::distance(fs::directory_iterator(folder.path()), {}); }

  bool is_writing() const {
    return std::ranges::any_of(fs::directory_iterator(folder.path()),
                               [](const fs::path& path) { return fs::exists(path / "packed"); });
  }

  /// Sends the signal once the output has been begun, and returns the signal that ended the command.
  int stop_with(int signal) const {
    std::vector<std::string> words = {"env",  "--default-signal", nmgen_path(), "pack", model, "-o",
                                      packed, "--prune=2:4"};
    std::vector<char*> arguments(words.size() + 1);
    std::ranges::transform(words, arguments.begin(), [](std::string& word) { return word.data(); });
    pid_t child = 0;
    REQUIRE(posix_spawnp(&child, "env", nullptr, nullptr, arguments.data(), environ) == 0);
    int status = 0;
    while (!is_writing()) {
      if (waitpid(child, &status, WNOHANG) != 0) FAIL("the command ended before it could be stopped");
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    kill(child, signal);
    waitpid(child, &status, 0);
    return WIFSIGNALED(status) ? WTERMSIG(status) : 0;
  }

  TemporaryFolder folder;
  std::string model = folder / "model";
  std::string packed = folder / "packed";
};

}  // namespace

TEST_CASE("a file past a limit is refused with that limit, in little memory") {
#ifdef __SANITIZE_ADDRESS__
  return skip("the address sanitizer cannot run under a limit on memory");
#endif
  const auto error_for = [](const std::string& name, const std::string& contents, int64_t size = 0) {
    const TemporaryFolder folder;
    put_file(folder / name, contents);
    if (size > 0) fs::resize_file(folder / name, size);
    const fs::path model = name.ends_with("index.json") ? folder.path() : folder / name;
    const CommandResult result = run_command({"prlimit", "--data=50000000", nmgen_path(), "inspect", model});
    CHECK(result.status == 1);
    return result.err;
  };
  const auto limit = [](int64_t value) { return contains(std::to_string(value)); };
  const std::string weights = "model.safetensors";
  const std::string index = "model.safetensors.index.json";
  const std::string nested = R"({"a":)" + repeated("[", 1'000'000);

  CHECK_THAT(error_for(weights, with_length("{", max_json_bytes + 1), 2 * max_json_bytes), limit(max_json_bytes));
  CHECK_THAT(error_for("config.json", "{", max_json_bytes + 1), limit(max_json_bytes));
  CHECK_THAT(error_for(weights, with_length(nested)), limit(max_json_depth));
  CHECK_THAT(error_for("config.json", nested), limit(max_json_depth));
  CHECK_THAT(error_for(index, nested), limit(max_json_depth));
  CHECK_THAT(error_for("config.json", R"({"a":[)" + repeated("0,", max_json_values)), limit(max_json_values));
  CHECK_THAT(error_for(weights, with_length("{" + repeated(R"("a":{},)", max_file_tensors + 2))),
             limit(max_file_tensors));
  CHECK_THAT(error_for(index, R"({"weight_map":{)" + repeated(R"("a":"b",)", max_model_tensors)),
             limit(max_model_tensors));
  CHECK_THAT(error_for(weights, with_length(R"({"a":{"dtype":"U8","shape":[)" + repeated("1,", 64) + "1]}}")),
             limit(max_tensor_dimensions));
  CHECK_THAT(error_for("config.json", R"({"model_type": "gpt2", "n_embd": 8, "n_layer": 1000000})"),
             limit(max_config_layers));
  CHECK_THAT(error_for("config.json", R"({"model_type": "gpt2", "n_embd": 1e9})"), contains("from 1 to 16777216"));
}

TEST_CASE("a quota that is reported only when a file is closed, as on NFS, leaves no output") {
#ifdef __SANITIZE_ADDRESS__
  return skip("the address sanitizer must be the first library to load");
#endif
  const TemporaryFolder folder;
  put_file(folder / "quota.cpp", R"(
    #include <cerrno>
    #include <fcntl.h>
    #include <sys/syscall.h>
    #include <unistd.h>
    int close(int file) {
      const bool was_written = (fcntl(file, F_GETFL) & O_ACCMODE) == O_WRONLY;
      const int result = syscall(SYS_close, file);
      if (was_written) errno = EDQUOT;
      return was_written ? -1 : result;
    })");
  REQUIRE(run_command({"c++", "-shared", "-fPIC", folder / "quota.cpp", "-o", folder / "quota.so"}).status == 0);
  put_checkpoint(folder / "plain", {weight_tensor("fc.weight", 8, 8)});
  put_checkpoint(folder / "masked", {weight_tensor("fc.weight_orig", 8, 8),
                                     float_tensor("fc.weight_mask", {8, 8}, std::vector<float>(64, 1))});
  output_of({"pack", folder / "plain", "-o", folder / "packed"});

  const std::string preload = "LD_PRELOAD=" + (folder / "quota.so").string();
  for (const auto& [command, model] : {std::pair{"pack", "plain"}, {"unpack", "packed"}, {"unpack", "masked"}}) {
    const CommandResult result =
        run_command({"env", preload, nmgen_path(), command, folder / model, "-o", folder / "out" / "model"});
    CHECK(result.status == 1);
    CHECK_THAT(result.err, contains("cannot write") && contains("quota exceeded"));
    CHECK(fs::is_empty(folder / "out"));
  }
}

TEST_CASE_METHOD(LongJob, "an interrupted pack leaves nothing, and ends by its signal") {
  const int signal = GENERATE(SIGINT, SIGTERM, SIGHUP);
  CHECK(stop_with(signal) == signal);
  CHECK(file_count() == 1);
}

TEST_CASE_METHOD(LongJob, "a killed pack leaves no output, and the next one removes its partial folder") {
  CHECK(stop_with(SIGKILL) == SIGKILL);
  CHECK_FALSE(fs::exists(packed));
  CHECK(file_count() == 2);
  put_checkpoint(model, {weight_tensor("fc.weight", 8, 8)});
  CHECK(run_nmgen({"pack", model, "-o", packed}).status == 0);
  CHECK_FALSE(is_writing());
  CHECK(file_count() == 2);
}
