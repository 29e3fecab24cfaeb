// Loads cubins, once for each context, and launches them by their recipes. Safe to share between threads.
#pragma once

#include <map>
#include <shared_mutex>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

#include "driver.h"
#include "recipe.h"
#include "staging.h"

namespace jax_cutlass {

// The attributes of a custom call.
struct Call {
  std::string_view kernel, cubin, recipe;
};

class Launcher {
 public:
  explicit Launcher(const std::string& driver_library) : driver_(driver_library) {}

  // Loads the kernel, which the driver does not allow while it captures a CUDA graph.
  void Prepare(CUstream stream, const Call& call);

  // Checks the recipe against the buffers, then launches. It never waits for the GPU.
  void Launch(CUstream stream, const Call& call, std::vector<Buffer> buffers);

 private:
  struct Kernel {
    CUfunction function;
    uint32_t resident_blocks;  // how many fit on the GPU at once, in whole clusters
  };
  // Context, cubin digest, threads, cluster size and shared memory.
  using Key = std::tuple<unsigned long long, std::array<uint64_t, 2>, uint32_t, uint32_t, uint32_t>;

  Kernel Find(const ScopedContext& context, const Call& call, const Recipe& recipe);
  Kernel Load(const Call& call, const Recipe& recipe) const;
  CUtensorMap Encode(const TensorMap& map, void* address) const;

  const Driver driver_;
  std::shared_mutex mutex_;
  std::map<Key, Kernel> kernels_;  // never unloaded: a CUDA graph may outlive any sign of its use
};

}  // namespace jax_cutlass
