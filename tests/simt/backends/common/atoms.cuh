// Stands in for CUDA on the host. A block's threads are coroutines that take turns, so they must all reach each shuffle
// and barrier, as they must on a GPU.
#pragma once

#include <fenv.h>
#include <math.h>
#include <setjmp.h>
#include <stdint.h>
#include <string.h>
#include <ucontext.h>

#include "backends/common/meta.cuh"
#include "epilogue/math.cuh"

// Inline PTX is dropped. The instructions that matter have stand-ins in the files named instructions.cuh.
#define asm(...)
#define volatile(...) ("")
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__
#define __align__(...)

namespace cute {
uint32_t cast_smem_ptr_to_uint(const void*);
}

namespace simt {

constexpr int kMaxThreads = 288, kSharedBytes = 227 * 1024;

struct Range {
  const char *start, *end;
};

static struct {
  unsigned x;
} threadIdx, blockIdx;
static int threads, faults;
static const Range* buffers;  // the last is null
static long loaded_bytes;
alignas(1024) static char shared[kSharedBytes];
static int rank;  // in the cluster

// Only a thread's start takes a context, since switching those makes a system call.
static jmp_buf caller, paused[kMaxThreads];
static ucontext_t starts[kMaxThreads];
static enum { kNew, kPaused, kEnded } states[kMaxThreads];
static int idle_turns;  // since any thread got further

// Runs the next thread that has not ended. If none can get further, that is a fault.
[[noreturn]] inline void run_next() {
  for (int tries = 0; tries < threads && idle_turns++ < 4 * threads; ++tries) {
    threadIdx.x = (threadIdx.x + 1) % threads;
    if (states[threadIdx.x] == kPaused) _longjmp(paused[threadIdx.x], 1);
    if (states[threadIdx.x] == kNew) idle_turns = 0, setcontext(&starts[threadIdx.x]);
  }
  for (int index = 0; index < threads; ++index) faults += states[index] != kEnded;
  _longjmp(caller, 1);
}

inline void wait_until(auto holds) {
  while (!holds()) {
    states[threadIdx.x] = kPaused;
    if (!_setjmp(paused[threadIdx.x])) run_next();
  }
  idle_turns = 0;
}

// Waits for the others of a group of so many threads.
inline void meet(int group) {
  static long arrivals[kMaxThreads + 1][kMaxThreads / 32];
  long& count = arrivals[group][threadIdx.x / group];
  const long end = (count++ / group + 1) * group;
  wait_until([&] { return count >= end; });
}

// Returns what `read` makes of the values of all threads in this one's group.
template <class T>
auto exchange(int group, const T& value, auto read) {
  static T values[kMaxThreads];
  values[threadIdx.x] = value;
  meet(group);
  const auto result = read(values + threadIdx.x / group * group);
  meet(group);
  return result;
}

inline unsigned either(int group, unsigned value) {
  return exchange(group, value, [&](const unsigned* values) {
    for (int index = 0; index < group; ++index) value |= values[index];
    return value;
  });
}

inline void check(const void* address, int size) {
  const char* start = static_cast<const char*>(address);
  const Range* range = buffers;
  while (range->start && !(range->start <= start && start + size <= range->end)) ++range;
  faults += !range->start || (start - range->start) % size;
}

template <class... Parameters, int... I>
void call(void (*kernel)(Parameters...), void** arguments, jc::Indices<I...>) {
  kernel(*static_cast<Parameters*>(arguments[I])...);
}

// Runs one block. Each thread that ends hands on to the next.
template <class... Parameters>
void run_block(void (*kernel)(Parameters...), void** arguments) {
  alignas(16) static char stacks[kMaxThreads][1 << 16];
  static void (*own_kernel)(Parameters...);
  static void** own_arguments;
  own_kernel = kernel, own_arguments = arguments;
  const auto thread = [] {
    call(own_kernel, own_arguments, jc::indices<sizeof...(Parameters)>());
    states[threadIdx.x] = kEnded, idle_turns = 0;
    run_next();
  };
  for (int index = 0; index < threads; ++index) {
    getcontext(&starts[index]);
    starts[index].uc_stack = {stacks[index], 0, sizeof stacks[index]}, states[index] = kNew;
    makecontext(&starts[index], +thread, 0);
  }
  threadIdx.x = threads - 1, idle_turns = 0;
  if (!_setjmp(caller)) run_next();
}

}  // namespace simt

using simt::blockIdx, simt::threadIdx;

inline auto __shfl_sync(unsigned, auto value, int lane, int) {
  return simt::exchange(32, value, [&](const auto* values) { return values[lane]; });
}
inline auto __shfl_xor_sync(unsigned, auto value, int bits) {
  return __shfl_sync(0, value, threadIdx.x % 32 ^ bits, 0);
}
inline unsigned __reduce_or_sync(unsigned, unsigned value) { return simt::either(32, value); }
inline bool __syncthreads_or(bool value) { return simt::either(simt::threads, value); }
inline void __syncwarp() { simt::meet(32); }
inline void __syncthreads() { simt::meet(simt::threads); }
inline float __uint_as_float(uint32_t bits) { return __builtin_bit_cast(float, bits); }
inline uint32_t __float_as_uint(float value) { return __builtin_bit_cast(uint32_t, value); }
inline float __fsub_rn(float x, float y) { return x - y; }
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }

inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t result = 0;
  for (int byte = 0; byte < 4; ++byte)
    result |= uint8_t((uint64_t(high) << 32 | low) >> 8 * (selector >> 4 * byte & 7)) << 8 * byte;
  return result;
}
