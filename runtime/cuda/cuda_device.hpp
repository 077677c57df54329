// Real GPUs: what the driver says of them, and the Device of a context.
#pragma once

#include <cstdint>
#include <vector>

#include "generator/target.hpp"
#include "runtime/device.hpp"

namespace nmgen {

/// The newest CUDA that the driver supports.
struct DriverVersion {
  int major = 0;
  int minor = 0;
};

struct Gpu {
  Target target;  ///< Its arch may be too old for nmgen.
  int64_t memory_bytes = 0;
  int64_t l2_bytes = 0;
};

// These neither need nor make a context. Each throws if there is no driver or no GPU, and says which.
DriverVersion driver_version();
std::vector<Gpu> list_gpus();  ///< By ordinal.
Gpu describe_gpu(int driver_handle);

/// The Device of this thread's current CUDA context. It is made on first use and lasts as long as the process. Its
/// properties and compiler serve any thread; everything else needs that context to be current. Throws if there is no
/// driver, no GPU or no current context, or if the GPU is too old.
Device& current_device();

/// Whether the driver is installed and sees a GPU.
bool has_gpu() noexcept;

}  // namespace nmgen
