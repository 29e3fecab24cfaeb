#include "launcher.h"

#include <algorithm>
#include <cstring>
#include <mutex>
#include <stdexcept>

#include "cubin.h"
#include "loans.h"

namespace jax_cutlass {
namespace {

// Makes sure that a span lies inside its buffer, and notes the alignment that it needs of the buffer.
void Admit(const Span& span, const std::vector<Buffer>& buffers, std::vector<uint64_t>& alignments) {
  const auto refuse = [&](const std::string& cause) {
    return std::runtime_error("buffer " + std::to_string(span.buffer) + " " + cause);
  };
  if (span.buffer >= buffers.size())
    throw refuse("is named by the recipe, but the call has only " + std::to_string(buffers.size()));
  const Buffer& buffer = buffers[span.buffer];
  if (span.offset > buffer.size || span.size > buffer.size - span.offset)
    throw refuse("has " + std::to_string(buffer.size) + " bytes, but the kernel needs " + std::to_string(span.size) +
                 " from offset " + std::to_string(span.offset));
  if (span.offset % span.alignment) throw refuse("is read at an offset that breaks its alignment");
  alignments[span.buffer] = std::max(alignments[span.buffer], span.alignment);
}

// The driver copies as much as the entry declares, whatever it is given.
void CheckArguments(const Step& step, const std::map<size_t, size_t>& parameters) {
  std::vector<size_t> given;
  bool joined = false;
  for (const Argument& argument : step.arguments) {
    if (!joined && !std::holds_alternative<Join>(argument)) given.push_back(0);
    joined = std::holds_alternative<Join>(argument);
    if (const auto* bytes = std::get_if<Bytes>(&argument)) given.back() += bytes->size();
    if (std::holds_alternative<Span>(argument)) given.back() += sizeof(void*);
    if (std::holds_alternative<TensorMap>(argument)) given.back() += sizeof(CUtensorMap);
  }
  for (const auto& [position, size] : parameters) {
    if (const size_t found = position < given.size() ? given[position] : 0; found < size)
      throw std::runtime_error("the launch recipe is damaged: it has " + std::to_string(found) +
                               " bytes for parameter " + std::to_string(position) + ", and the kernel takes " +
                               std::to_string(size));
  }
}

void* Address(const Span& span, const std::vector<Buffer>& buffers) {
  return reinterpret_cast<void*>(buffers[span.buffer].address + span.offset);
}

std::string Entry(const Call& call, const Step& step) { return std::string(call.kernel).append(step.suffix); }

CUtensorMapDataType ItemType(uint32_t size) {
  switch (size) {
    case 1:
      return CU_TENSOR_MAP_DATA_TYPE_UINT8;
    case 2:
      return CU_TENSOR_MAP_DATA_TYPE_UINT16;
    case 4:
      return CU_TENSOR_MAP_DATA_TYPE_UINT32;
    case 8:
      return CU_TENSOR_MAP_DATA_TYPE_UINT64;
  }
  throw std::runtime_error("a tensor map has items of " + std::to_string(size) + " bytes, not 1, 2, 4 or 8");
}

CUtensorMapSwizzle Swizzle(uint32_t bytes) {
  switch (bytes) {
    case 0:
      return CU_TENSOR_MAP_SWIZZLE_NONE;
    case 32:
      return CU_TENSOR_MAP_SWIZZLE_32B;
    case 64:
      return CU_TENSOR_MAP_SWIZZLE_64B;
    case 128:
      return CU_TENSOR_MAP_SWIZZLE_128B;
  }
  throw std::runtime_error("a tensor map swizzles " + std::to_string(bytes) + " bytes, not 0, 32, 64 or 128");
}

CUlaunchAttribute ClusterAttribute(uint32_t size) {
  CUlaunchAttribute attribute{};
  attribute.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
  attribute.value.clusterDim = {size, 1, 1};
  return attribute;
}

CUlaunchAttribute OverlapAttribute() {
  CUlaunchAttribute attribute{};
  attribute.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
  attribute.value.programmaticStreamSerializationAllowed = 1;
  return attribute;
}

}  // namespace

void Launcher::Prepare(CUstream stream, const Site& site, const Call& call) {
  const ScopedContext context(driver_, stream);
  Find(context, call);
  PrepareStaging(context, stream, site);
}

void Launcher::PrepareStaging(const ScopedContext& context, CUstream stream, const Site& site) {
  if (!site.is_steady()) copier_.Load(context);
  CollectLoans(driver_, context, stream, site.pool);
}

void Launcher::Launch(CUstream stream, const Site& site, const Call& call, std::vector<Buffer> buffers) {
  const ScopedContext context(driver_, stream);
  const Ready& ready = Find(context, call);
  const std::vector<Step>& steps = ready.recipe.steps;
  std::vector<uint64_t> alignments(buffers.size());
  for (const Step& step : steps) {
    for (const Argument& argument : step.arguments) {
      if (const Span* span = SpanOf(argument)) Admit(*span, buffers, alignments);
    }
  }
  Staging staging(driver_, copier_, stream, context, site);
  staging.Begin(buffers.data(), alignments, site.hints ? site.hints->in_place : ready.elementwise);
  // Kernels without hints have non-coherent loads, which their wait for a predecessor does not order.
  for (size_t i = 0; i < steps.size(); ++i) Start(stream, ready.kernels[i], steps[i], buffers, site.hints.has_value());
  staging.Finish();
}

void Launcher::RunStaged(CUstream stream, const Site& site, Buffer* buffers, size_t count,
                         const std::function<void()>& action) {
  const ScopedContext context(driver_, stream);
  if (count == 0) {  // The library is being initialised.
    PrepareStaging(context, stream, site);
    action();
    return;
  }
  Staging staging(driver_, copier_, stream, context, site);
  staging.Begin(buffers, std::vector<uint64_t>(count, 16), site.hints ? site.hints->in_place : InPlace());
  action();
  staging.Finish();
}

void Launcher::Start(CUstream stream, const Kernel& kernel, const Step& step, const std::vector<Buffer>& buffers,
                     bool may_overlap) const {
  // A parameter starts at its argument's slot, and an array runs on into those of its other entries.
  std::vector<CUtensorMap> slots(step.arguments.size());
  std::vector<void*> arguments;
  char* next = nullptr;
  for (size_t i = 0; i < slots.size(); ++i) {
    const Argument& argument = step.arguments[i];
    const auto append = [&](const auto& value) {
      if (i == 0 || !std::holds_alternative<Join>(step.arguments[i - 1]))
        arguments.push_back(next = reinterpret_cast<char*>(&slots[i]));
      std::memcpy(next, &value, sizeof value);
      next += sizeof value;
    };
    if (const auto* span = std::get_if<Span>(&argument))
      append(Address(*span, buffers));
    else if (const auto* map = std::get_if<TensorMap>(&argument))
      append(Encode(*map, Address(map->span, buffers)));
    else if (const auto* bytes = std::get_if<Bytes>(&argument))
      arguments.push_back(const_cast<char*>(bytes->data()));
  }

  CUlaunchAttribute attributes[2];
  unsigned count = 0;
  if (step.cluster > 1) attributes[count++] = ClusterAttribute(step.cluster);
  if (step.overlaps && may_overlap) attributes[count++] = OverlapAttribute();
  // A persistent block that had to wait for a free multiprocessor would double the kernel's time.
  const uint32_t blocks = step.persistent ? std::min(step.blocks, kernel.resident_blocks) : step.blocks;
  const CUlaunchConfig config{blocks, 1, 1, step.threads, 1, 1, step.shared_bytes, stream, attributes, count};
  driver_.Check(driver_.cuLaunchKernelEx(&config, kernel.function, arguments.data(), nullptr), "the launch");
}

const Launcher::Ready& Launcher::Find(const ScopedContext& context, const Call& call) {
  {
    std::shared_lock lock(mutex_);
    if (auto found = calls_.find({context.id(), call.recipe, call.kernel}); found != calls_.end())
      return *found->second;
  }
  auto ready = std::make_unique<Ready>();
  ready->kernel = call.kernel, ready->attribute = call.recipe, ready->encoded = unpack_(call.recipe);
  ready->recipe = Decode(ready->encoded);
  const std::string image = unpack_(call.cubin);
  if (Checksum(image) != ready->recipe.cubin_checksum)
    throw std::runtime_error("the cubin is damaged: its checksum does not match");
  ready->elementwise = ElementwisePairs(ready->recipe);
  const Cubin cubin(image);
  for (const Step& step : ready->recipe.steps) {
    CheckArguments(step, cubin.Parameters(Entry(call, step)));
    ready->kernels.push_back(Find(context, {call.kernel, image, call.recipe}, ready->recipe, step));
  }
  const CallKey key{context.id(), ready->attribute, ready->kernel};
  std::unique_lock lock(mutex_);
  return *calls_.try_emplace(key, std::move(ready)).first->second;
}

Launcher::Kernel Launcher::Find(const ScopedContext& context, const Call& call, const Recipe& recipe,
                                const Step& step) {
  const Key key{context.id(), recipe.cubin_digest, Entry(call, step), step.threads, step.cluster, step.shared_bytes};
  {
    std::shared_lock lock(mutex_);
    if (auto found = kernels_.find(key); found != kernels_.end()) return found->second;
  }
  // No lock is held while loading. A load can wait for its GPU, whose collective can wait for a launch
  // that another thread has yet to make on another GPU.
  const Kernel kernel = Load(call, step);
  std::unique_lock lock(mutex_);
  return kernels_.emplace(key, kernel).first->second;
}

Launcher::Kernel Launcher::Load(const Call& call, const Step& step) const {
  CUmodule module;
  driver_.Check(driver_.cuModuleLoadData(&module, call.cubin.data()), "loading the cubin");
  try {
    Kernel kernel{nullptr, UINT32_MAX};
    driver_.Check(driver_.cuModuleGetFunction(&kernel.function, module, Entry(call, step).c_str()),
                  "finding the kernel in its cubin");
    driver_.Check(
        driver_.cuFuncSetAttribute(kernel.function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, step.shared_bytes),
        "reserving shared memory");
    if (step.persistent) {
      CUlaunchAttribute cluster = ClusterAttribute(step.cluster);
      const CUlaunchConfig config{step.cluster, 1, 1, step.threads, 1, 1, step.shared_bytes, nullptr, &cluster, 1};
      int clusters = 0;
      driver_.Check(driver_.cuOccupancyMaxActiveClusters(&clusters, kernel.function, &config),
                    "counting the clusters that fit");
      kernel.resident_blocks = std::max(clusters, 1) * step.cluster;
    }
    return kernel;
  } catch (...) {
    driver_.cuModuleUnload(module);
    throw;
  }
}

CUtensorMap Launcher::Encode(const TensorMap& map, void* address) const {
  std::array<cuuint32_t, TensorMap::kMaxRank> steps{1, 1, 1, 1, 1};
  const CUtensorMapDataType type = map.tf32 ? CU_TENSOR_MAP_DATA_TYPE_TFLOAT32 : ItemType(map.item_size);
  CUtensorMap encoded;
  const auto encode = [&](auto function, auto... box) {
    driver_.Check(function(&encoded, type, map.rank, address, map.extents.data(), map.strides.data() + 1, box...,
                           steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, Swizzle(map.swizzle),
                           CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
                  "encoding a tensor map");
  };
  if (map.im2col) {
    std::copy(map.box.begin() + 1, map.box.begin() + map.rank - 1, steps.begin() + 1);
    encode(driver_.cuTensorMapEncodeIm2col, map.lower.data(), map.upper.data(), map.box[0], map.box[map.rank - 1]);
  } else {
    encode(driver_.cuTensorMapEncodeTiled, map.box.data());
  }
  return encoded;
}

}  // namespace jax_cutlass
