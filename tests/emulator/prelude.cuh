// Comes before a kernel's source: CUDA's keywords, and the hooks that the host compiler's sanitizers call.
//
// The kernel is compiled with -fsanitize=thread, but only for the call that this puts before every load and store. No
// sanitizer's library is linked.
#pragma once

#include "instructions.cuh"

#define NMGEN_EXPORT extern "C" __attribute__((visibility("default")))
#define NMGEN_HOOK extern "C" __attribute__((no_sanitize("thread", "undefined")))

// Everything is inlined, as on a GPU: the compiler puts no hook on a structure that a call takes or returns.
#define __global__ __attribute__((flatten))
#define __device__
#define __forceinline__ inline
#define __grid_constant__

// This stands between `void` and the kernel's name, so it ends that declaration and begins it again.
#define __launch_bounds__(threads, resident)             \
  nmgen_unused();                                        \
  NMGEN_EXPORT const int nmgen_launch_bound = (threads); \
  NMGEN_EXPORT const int nmgen_resident = (resident);    \
  extern "C" __global__ void

// The linker's names for the two ends of this object.
extern "C" __attribute__((visibility("hidden"))) const char __ehdr_start[], _end[];

namespace kernels::ptx {
namespace host = nmgen::emulator::instructions;
using nmgen::emulator::factor_of;
using nmgen::emulator::Site;
}  // namespace kernels::ptx

namespace nmgen::emulator {

/// Most accesses are to what a GPU would keep in registers, and end here.
NMGEN_HOOK inline void on_access(Access access, const void* pointer, u64 bytes, u64 alignment) {
  const auto address = reinterpret_cast<u64>(pointer);
  if (address >= instructions::running->stack_begin && address + bytes <= instructions::running->stack_end) return;
  if (address >= reinterpret_cast<u64>(__ehdr_start) && address + bytes <= reinterpret_cast<u64>(_end)) return;
  instructions::check_access(access, pointer, bytes, alignment);
}

NMGEN_HOOK void __tsan_init() {}
NMGEN_HOOK void __tsan_read_range(void* address, long bytes) { on_access(Access::load, address, bytes, 1); }
NMGEN_HOOK void __tsan_write_range(void* address, long bytes) { on_access(Access::store, address, bytes, 1); }

// The compiler calls the 16-byte hooks for any structure of that size that is aligned to 8.
#define NMGEN_ACCESS_HOOKS(bytes, alignment)                                                                \
  NMGEN_HOOK void __tsan_read##bytes(void* address) { on_access(Access::load, address, bytes, alignment); } \
  NMGEN_HOOK void __tsan_write##bytes(void* address) { on_access(Access::store, address, bytes, alignment); }
NMGEN_ACCESS_HOOKS(1, 1)
NMGEN_ACCESS_HOOKS(2, 2)
NMGEN_ACCESS_HOOKS(4, 4)
NMGEN_ACCESS_HOOKS(8, 8)
NMGEN_ACCESS_HOOKS(16, 8)

// Each handler's first argument begins with a file and a line.
#define NMGEN_UNDEFINED(name, cause, ...)                                    \
  NMGEN_HOOK void __ubsan_handle_##name##_abort(void* site, ##__VA_ARGS__) { \
    instructions::report_undefined(cause, *static_cast<const Site*>(site));  \
  }
NMGEN_UNDEFINED(type_mismatch_v1, "a misaligned access", void*)
NMGEN_UNDEFINED(out_of_bounds, "an index out of its array's bounds", void*)
NMGEN_UNDEFINED(shift_out_of_bounds, "a shift out of range", void*, void*)
NMGEN_UNDEFINED(add_overflow, "a signed overflow", void*, void*)
NMGEN_UNDEFINED(sub_overflow, "a signed overflow", void*, void*)
NMGEN_UNDEFINED(mul_overflow, "a signed overflow", void*, void*)
NMGEN_UNDEFINED(negate_overflow, "a signed overflow", void*)
NMGEN_UNDEFINED(divrem_overflow, "a division by zero, or one that overflows", void*, void*)

template <class Arguments>
Arguments parameter_of(void (*kernel)(Arguments));

}  // namespace nmgen::emulator

/// Comes after the source. The copy of the arguments is the launch's work, and so is not checked.
#define NMGEN_ENTRY(kernel)                                                                             \
  using NmgenArguments = decltype(nmgen::emulator::parameter_of(kernel));                               \
  NMGEN_EXPORT const int nmgen_argument_bytes = sizeof(NmgenArguments);                                 \
  NMGEN_EXPORT __attribute__((no_sanitize("thread", "undefined"))) void nmgen_entry(const void* from) { \
    NmgenArguments arguments;                                                                           \
    __builtin_memcpy(&arguments, from, sizeof arguments);                                               \
    kernel(arguments);                                                                                  \
  }
