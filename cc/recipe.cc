#include "recipe.h"

#include <cstring>
#include <limits>
#include <stdexcept>
#include <string>

namespace jax_cutlass {
namespace {

constexpr uint64_t kVersion = 1;
enum Kind : uint64_t { kBytes, kPointer, kTensorMap };

[[noreturn]] void Damaged(const char* cause) {
  throw std::runtime_error(std::string("the launch recipe is damaged: ") + cause);
}

class Reader {
 public:
  explicit Reader(std::string_view bytes) : rest_(bytes) {}

  std::string_view rest() const { return rest_; }

  std::string_view Take(uint64_t count) {
    if (count > rest_.size()) Damaged("it ends early");
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(count);
    return taken;
  }

  template <class T = uint64_t>
  T Word() {
    uint64_t word;
    std::memcpy(&word, Take(sizeof word).data(), sizeof word);
    if (word > static_cast<uint64_t>(std::numeric_limits<T>::max())) Damaged("a number is out of range");
    return static_cast<T>(word);
  }

 private:
  std::string_view rest_;
};

Span ReadSpan(Reader& reader) {
  const Span span{reader.Word(), reader.Word(), reader.Word(), reader.Word()};
  if (span.alignment == 0) Damaged("an alignment is zero");
  return span;
}

TensorMap ReadTensorMap(Reader& reader) {
  TensorMap map{};
  map.span = {reader.Word(), reader.Word(), 0, 16};
  map.item_size = reader.Word<uint8_t>();
  map.swizzle = reader.Word<uint8_t>();
  map.rank = reader.Word<uint8_t>();
  if (map.rank < 1 || map.rank > TensorMap::kMaxRank) Damaged("a tensor map's rank is not 1 to 5");
  // The span is derived here, so that the bounds check holds for what the hardware is told.
  map.span.size = map.item_size;
  for (uint32_t i = 0; i < map.rank; ++i) {
    map.extents[i] = reader.Word<uint32_t>();
    map.strides[i] = reader.Word();
    map.box[i] = reader.Word<uint32_t>();
    uint64_t reach;
    if (map.extents[i] == 0 || __builtin_mul_overflow(map.extents[i] - 1, map.strides[i], &reach) ||
        __builtin_add_overflow(map.span.size, reach, &map.span.size))
      Damaged("a tensor map's extent is out of range");
  }
  if (map.strides[0] != map.item_size) Damaged("a tensor map's first dimension is not contiguous");
  return map;
}

Argument ReadArgument(Reader& reader) {
  switch (reader.Word()) {
    case kBytes:
      return reader.Take(reader.Word());
    case kPointer:
      return ReadSpan(reader);
    case kTensorMap:
      return ReadTensorMap(reader);
  }
  Damaged("an argument is of an unknown kind");
}

}  // namespace

uint32_t Checksum(std::string_view bytes) {
  static const auto table = [] {
    std::array<uint32_t, 256> entries;
    for (uint32_t i = 0; i < entries.size(); ++i) {
      entries[i] = i;
      for (int bit = 0; bit < 8; ++bit) entries[i] = entries[i] >> 1 ^ (entries[i] & 1 ? 0xedb88320 : 0);
    }
    return entries;
  }();
  uint32_t sum = ~0u;
  for (unsigned char byte : bytes) sum = table[(sum ^ byte) & 0xff] ^ sum >> 8;
  return ~sum;
}

Recipe Decode(std::string_view encoded) {
  Reader reader(encoded);
  if (const uint64_t version = reader.Word(); version != kVersion)
    throw std::runtime_error("the launch recipe has version " + std::to_string(version) +
                             ", and this jax-cutlass reads version " + std::to_string(kVersion) +
                             ": upgrade jax-cutlass");
  if (const uint64_t expected = reader.Word(); expected != Checksum(reader.rest()))
    Damaged("its checksum does not match");

  Recipe recipe;
  recipe.cubin_digest = {reader.Word(), reader.Word()};
  for (uint32_t* field :
       {&recipe.cubin_checksum, &recipe.blocks, &recipe.threads, &recipe.cluster, &recipe.shared_bytes})
    *field = reader.Word<uint32_t>();
  recipe.persistent = reader.Word<bool>();
  recipe.overlaps = reader.Word<bool>();
  if (recipe.cluster == 0 || recipe.blocks == 0 || recipe.blocks % recipe.cluster)
    Damaged("the grid is not a whole number of clusters");
  while (!reader.rest().empty()) recipe.arguments.push_back(ReadArgument(reader));
  return recipe;
}

}  // namespace jax_cutlass
