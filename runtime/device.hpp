#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <string>

#include "generator/compiler/compiler.hpp"
#include "generator/problem.hpp"
#include "nmgen/error.hpp"

namespace nmgen {

/// A `CUstream`.
using Stream = void*;

/// A loaded kernel.
class Function {
 public:
  virtual ~Function() = default;

  /// `arguments` is the kernel's one parameter. Neither allocates nor waits, and is safe from several threads.
  virtual void launch(int64_t blocks, std::span<const std::byte> arguments, Stream stream) const = 0;
};

/// Work that was captured once, to be timed with no host in the way.
class Recording {
 public:
  virtual ~Recording() = default;

  /// Runs it and waits.
  virtual double time_microseconds() = 0;
};

/// The only way from the runtime and the tuner to a GPU.
class Device {
 public:
  virtual ~Device() = default;

  virtual const Target& target() const = 0;
  virtual const Compiler& compiler() const = 0;
  virtual int64_t l2_bytes() const = 0;

  /// The driver and compiler, in words.
  virtual std::string software() const = 0;

  virtual std::unique_ptr<Function> load(const Kernel& kernel, std::span<const std::byte> binary) = 0;
  virtual EncodedTensorMap encode(const TiledMatrix& matrix) const = 0;

  /// Aligned to 256 bytes, and freed with its last owner. Zero bytes give null.
  virtual std::shared_ptr<std::byte> allocate(size_t bytes) = 0;

  // Each of these is ordered after earlier work on the default stream, and is complete when it returns.
  virtual void upload(void* to, std::span<const std::byte> from) = 0;
  void download(std::span<std::byte> to, const void* from) { download_after(nullptr, to, from); }
  virtual void copy(void* to, const void* from, size_t bytes) = 0;
  virtual void fill(void* to, std::byte value, size_t bytes) = 0;

  virtual void download_after(Stream stream, std::span<std::byte> to, const void* from) = 0;
  virtual void wait_for(Stream stream) = 0;

  /// Waits for all streams.
  virtual void synchronize() = 0;

  /// Captures what `work` launches on the stream that it is given.
  virtual std::unique_ptr<Recording> record(const std::function<void(Stream)>& work) = 0;
};

}  // namespace nmgen
