#include <future>

#include <sys/wait.h>
#include <unistd.h>

#include "tests/emulator/emulated_device.hpp"
#include "tests/emulator/tiny_kernel.hpp"
#include "tests/support/catch.hpp"

namespace nmgen::emulator {
namespace {

/// Each block adds one to a counter.
struct Counter {
  explicit Counter(EmulatedDevice& own_device, const Kernel& kernel = counting())
      : device(own_device), function(device.load(kernel, device.compiler().compile(kernel, device.target()).binary)) {
    device.fill(memory.get(), std::byte{0}, sizeof(uint32_t));
  }

  static Kernel counting() { return TinyKernel{.body = "if (t == 0) ++out[0];"}.kernel(); }

  void launch(int blocks, Stream stream = nullptr) const {
    const TinyArguments arguments{.out = memory.get()};
    function->launch(blocks, std::as_bytes(std::span(&arguments, 1)), stream);
  }

  uint32_t value() const {
    uint32_t value = 0;
    device.download(std::as_writable_bytes(std::span(&value, 1)), memory.get());
    return value;
  }

  EmulatedDevice& device;
  std::unique_ptr<Function> function;
  std::shared_ptr<std::byte> memory = device.allocate(sizeof(uint32_t));
};

}  // namespace

TEST_CASE("an allocation is aligned, poisoned and exact") {
  EmulatedDevice device;
  auto memory = device.allocate(8);
  std::byte* const start = memory.get();
  CHECK(reinterpret_cast<uintptr_t>(start) % 256 == 0);
  CHECK(device.allocate(0) == nullptr);

  Words words(2);
  const auto bytes = std::as_writable_bytes(std::span(words));
  device.fill(start, std::byte{1}, 2);
  device.copy(start + 6, start, 2);
  device.download(bytes, start);
  CHECK(words == Words{0xffff0101, 0x0101ffff});

  CHECK_THROWS_AS(device.upload(start + 1, bytes), DeviceFault);
  memory.reset();
  CHECK_THROWS_AS(device.download(bytes, start), DeviceFault);
}

TEST_CASE("the device works on after a fault") {
  EmulatedDevice device;
  const TinyKernel faulty{.body = "sync_block(); out[t] = 0; sync_block();", .threads = 288};
  CHECK_THROWS_AS(faulty.run_on(device), DeviceFault);
  const Counter counter(device);
  counter.launch(3);
  CHECK(counter.value() == 3);
  CHECK(device.launched() == std::vector<std::string>{"tiny", "tiny"});
}

TEST_CASE("a launch must keep to the limits") {
  EmulatedDevice device;
  const auto launch = [&](int Kernel::*field, int value) {
    Kernel kernel = Counter::counting();
    kernel.*field = value;
    Counter(device, kernel).launch(3);
  };
  CHECK_THROWS_WITH(launch(&Kernel::threads, 64), contains("1 to 32 threads"));
  CHECK_NOTHROW(launch(&Kernel::shared_bytes, device.target().shared_bytes()));
  CHECK_THROWS_WITH(launch(&Kernel::shared_bytes, device.target().shared_bytes() + 1), contains("shared memory"));
  CHECK_THROWS_WITH(launch(&Kernel::cluster, 2), contains("not a multiple"));
  CHECK_THROWS_WITH(launch(&Kernel::cluster, 9), contains("1 to 8 blocks in a cluster"));
  CHECK_THROWS_WITH(Counter(device).function->launch(1, {}, nullptr), contains("bytes of arguments"));

  EmulatedDevice ampere(Target::named("A100"));
  CHECK_THROWS_WITH(TinyKernel{.cluster = 2}.run_on(ampere), contains("1 to 1 blocks in a cluster"));
}

TEST_CASE("a tensor map keeps to the driver's rules") {
  EmulatedDevice device;
  const auto memory = device.allocate(4096);
  const TiledMatrix good{memory.get(), 2, 16, 128, 256, 8, 64, 128};
  const auto encode_with = [&](auto field, auto value) {
    TiledMatrix matrix = good;
    matrix.*field = value;
    device.encode(matrix);
  };
  CHECK_NOTHROW(device.encode(good));
  CHECK_THROWS_WITH(encode_with(&TiledMatrix::data, memory.get() + 8), contains("base"));
  CHECK_THROWS_WITH(encode_with(&TiledMatrix::row_bytes, 264), contains("stride"));
  CHECK_THROWS_WITH(encode_with(&TiledMatrix::rows, 0), contains("a matrix has"));
  CHECK_THROWS_WITH(encode_with(&TiledMatrix::box_rows, 257), contains("1 to 256"));
  CHECK_THROWS_WITH(encode_with(&TiledMatrix::box_columns, 60), contains("multiple of 16"));
  CHECK_THROWS_WITH(encode_with(&TiledMatrix::swizzle_bytes, 64), contains("swizzle's span"));
  CHECK_THROWS_WITH(EmulatedDevice(Target::named("A100")).encode(good), contains("no TMA"));
}

TEST_CASE("a recording runs when it is timed, unless its time is scripted") {
  EmulatedDevice device;
  const Counter counter(device);
  const auto recording = device.record([&](Stream stream) {
    counter.launch(1, stream);
    counter.launch(2, stream);
  });
  CHECK(counter.value() == 0);
  CHECK(recording->time_microseconds() == 2);
  CHECK(counter.value() == 3);

  device.scripted_time = [](const Kernel& kernel) { return kernel.threads; };
  CHECK(recording->time_microseconds() == 64);
  CHECK(counter.value() == 3);
  CHECK(device.launched().size() == 2);
}

TEST_CASE("tampering reaches the source and the templates, past the disk cache") {
  EmulatedDevice device;
  const TinyKernel tiny{.body = "out[0] = warp_size + 3000;", .output_words = 1};
  const auto replace = [&](const std::string& file, const std::string& from, const std::string& to) {
    device.tamper = [=](const Kernel&, std::string_view name, std::string text) {
      return name == file ? text.replace(text.find(from), from.size(), to) : text;
    };
    return tiny.run_on(device)[0];
  };
  CHECK(tiny.run_on(device)[0] == 3032);
  CHECK(replace("", "+ 3000", "+ 2000") == 2032);
  CHECK(replace("base.cuh", "warp_size = 32", "warp_size = 33") == 3033);
  CHECK(device.compilations() == 3);
}

TEST_CASE("bad source and bad binaries are errors") {
  EmulatedDevice device;
  CHECK_THROWS_WITH(TinyKernel{"\nundeclared();"}.run_on(device), contains("body:2") && contains("undeclared"));
  CHECK_THROWS_WITH(device.load(Counter::counting(), std::vector<std::byte>(100)), contains("cannot load tiny"));
}

TEST_CASE("several threads compile and launch at once") {
  EmulatedDevice device;
  const Counter shared(device);
  std::vector<std::future<uint32_t>> threads(4);
  for (auto& thread : threads) {
    thread = std::async(std::launch::async, [&] {
      const Counter own(device);
      for (int i = 0; i < 50; ++i) {
        shared.launch(2);
        own.launch(1);
      }
      return own.value();
    });
  }
  for (auto& thread : threads) CHECK(thread.get() == 50);
  CHECK(shared.value() == 400);
}

TEST_CASE("a forked child launches") {
  EmulatedDevice device;
  const Counter counter(device);
  counter.launch(2);
  const pid_t child = fork();
  if (child == 0) {
    counter.launch(3);
    _exit(static_cast<int>(counter.value()));
  }
  int status = 0;
  REQUIRE(waitpid(child, &status, 0) == child);
  CHECK(WEXITSTATUS(status) == 5);
}

}  // namespace nmgen::emulator
