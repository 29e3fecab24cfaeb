// Aligned stand-ins for buffers that TMA cannot address.
//
// XLA hands a custom call a slice of a larger array in place, whatever its offset, and that is not known
// when the call is lowered. Such a buffer is copied for the launch. No other launch allocates anything.
#pragma once

#include <vector>

#include "driver.h"

namespace jax_cutlass {

// The libraries of collective kernels have this struct too, so it cannot change.
struct Buffer {
  uintptr_t address;
  uint64_t size;
  bool is_result;
};

class Staging {
 public:
  Staging(const Driver& driver, CUstream stream, const ScopedContext& context)
      : driver_(driver), stream_(stream), context_(context) {}
  Staging(const Staging&) = delete;
  ~Staging();

  // Points `buffer` at aligned memory, which gets an operand's contents.
  void Replace(Buffer& buffer);

  // After the launch: copies results to where they belong.
  void Finish() const;

 private:
  CUdeviceptr Allocate(uint64_t size);
  CUdeviceptr AllocateFor(CUgraph graph, uint64_t size) const;

  const Driver& driver_;
  const CUstream stream_;
  const ScopedContext& context_;
  std::vector<std::pair<Buffer, CUdeviceptr>> results_;
  std::vector<CUdeviceptr> stream_ordered_;
};

}  // namespace jax_cutlass
