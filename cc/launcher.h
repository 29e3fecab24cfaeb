// Loads cubins, once for each context, and launches them by their recipes. Safe to share between threads.
#pragma once

#include <functional>
#include <map>
#include <memory>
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
  // Returns the cubin or the recipe that a call's attribute holds, or throws. The launcher holds no lock while it runs.
  using Unpack = std::string (*)(std::string_view attribute);

  Launcher(const std::string& driver_library, Unpack unpack)
      : driver_(driver_library), unpack_(unpack), copier_(driver_) {}

  // Loads the kernels, which the driver does not allow while it captures a CUDA graph.
  void Prepare(CUstream stream, const Site& site, const Call& call);

  // Checks the recipe against the buffers, then launches. It never waits for the GPU.
  void Launch(CUstream stream, const Site& site, const Call& call, std::vector<Buffer> buffers);

  // Serves a library that launches by itself: runs `action` in the stream's context, with buffers that TMA can address
  // and that are apart. A library loads its kernel through a call with no buffers.
  void RunStaged(CUstream stream, const Site& site, Buffer* buffers, size_t count, const std::function<void()>& action);

 private:
  struct Kernel {
    CUfunction function;
    uint32_t resident_blocks;  // how many fit on the GPU at once, in whole clusters
  };
  // Context, cubin digest, entry, threads, cluster size and shared memory.
  using Key = std::tuple<unsigned long long, std::array<uint64_t, 2>, std::string, uint32_t, uint32_t, uint32_t>;

  // A call that is ready to launch. XLA prepares each call each time that it runs, so finding one must be quick.
  struct Ready {
    std::string kernel, attribute, encoded;  // the last two are the recipe, before and after unpacking
    Recipe recipe;                           // points into `encoded`
    std::vector<Kernel> kernels;
    InPlace elementwise;  // stands in for the hints of a call that has none
  };
  // Context, the recipe's attribute and kernel name. The views point into the Ready.
  using CallKey = std::tuple<unsigned long long, std::string_view, std::string_view>;

  void PrepareStaging(const ScopedContext& context, CUstream stream, const Site& site);
  const Ready& Find(const ScopedContext& context, const Call& call);
  Kernel Find(const ScopedContext& context, const Call& call, const Recipe& recipe, const Step& step);
  Kernel Load(const Call& call, const Step& step) const;
  void Start(CUstream stream, const Kernel& kernel, const Step& step, const std::vector<Buffer>& buffers,
             bool may_overlap) const;
  CUtensorMap Encode(const TensorMap& map, void* address) const;

  const Driver driver_;
  const Unpack unpack_;
  Copier copier_;
  std::shared_mutex mutex_;
  std::map<Key, Kernel> kernels_;  // never unloaded: a CUDA graph may outlive any sign of its use
  std::map<CallKey, std::unique_ptr<Ready>> calls_;
};

}  // namespace jax_cutlass
