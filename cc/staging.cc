#include "staging.h"

#include <map>
#include <mutex>

namespace jax_cutlass {
namespace {

// XLA's CUDA graphs cannot hold allocation nodes, so a graph borrows a block until it is destroyed. The
// driver forbids freeing memory at that point, so the block waits here for the next graph.
struct Block {
  std::pair<unsigned long long, uint64_t> context_and_size;
  CUdeviceptr address;
};

class IdleBlocks {
 public:
  static IdleBlocks& Get() {
    static auto* blocks = new IdleBlocks;  // graphs may outlive static destructors
    return *blocks;
  }

  bool Take(Block& block) {
    std::lock_guard lock(mutex_);
    const auto node = blocks_.extract(block.context_and_size);
    if (node) block.address = node.mapped();
    return bool(node);
  }

  static void CUDA_CB Return(void* borrowed) {
    const auto* block = static_cast<Block*>(borrowed);
    std::lock_guard lock(Get().mutex_);
    Get().blocks_.emplace(block->context_and_size, block->address);
    delete block;
  }

 private:
  std::mutex mutex_;
  std::multimap<decltype(Block::context_and_size), CUdeviceptr> blocks_;
};

}  // namespace

Staging::~Staging() {
  for (CUdeviceptr address : stream_ordered_) driver_.cuMemFreeAsync(address, stream_);
}

void Staging::Replace(Buffer& buffer) {
  const CUdeviceptr aligned = Allocate(buffer.size);
  if (buffer.is_result)
    results_.emplace_back(buffer, aligned);
  else
    driver_.Check(driver_.cuMemcpyDtoDAsync(aligned, buffer.address, buffer.size, stream_), "aligning an operand");
  buffer.address = aligned;
}

void Staging::Finish() const {
  for (const auto& [buffer, aligned] : results_)
    driver_.Check(driver_.cuMemcpyDtoDAsync(buffer.address, aligned, buffer.size, stream_), "placing a result");
}

CUdeviceptr Staging::Allocate(uint64_t size) {
  CUstreamCaptureStatus status;
  CUgraph graph;
  driver_.Check(driver_.cuStreamGetCaptureInfo(stream_, &status, nullptr, &graph, nullptr, nullptr, nullptr),
                "asking whether the stream is captured");
  if (status == CU_STREAM_CAPTURE_STATUS_ACTIVE) return AllocateFor(graph, size);
  CUdeviceptr address;
  driver_.Check(driver_.cuMemAllocAsync(&address, size, stream_), "allocating for a misaligned slice");
  return stream_ordered_.emplace_back(address);
}

CUdeviceptr Staging::AllocateFor(CUgraph graph, uint64_t size) const {
  Block block{{context_.id(), size}, 0};
  if (!IdleBlocks::Get().Take(block)) {
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;  // the only one that allows allocating
    driver_.cuThreadExchangeStreamCaptureMode(&mode);
    const CUresult status = driver_.cuMemAlloc(&block.address, size);
    driver_.cuThreadExchangeStreamCaptureMode(&mode);
    driver_.Check(status, "allocating for a misaligned slice");
  }
  CUuserObject loan;
  driver_.Check(
      driver_.cuUserObjectCreate(&loan, new Block(block), IdleBlocks::Return, 1, CU_USER_OBJECT_NO_DESTRUCTOR_SYNC),
      "lending memory to a graph");
  driver_.Check(driver_.cuGraphRetainUserObject(graph, loan, 1, CU_GRAPH_USER_OBJECT_MOVE),
                "lending memory to a graph");
  return block.address;
}

}  // namespace jax_cutlass
