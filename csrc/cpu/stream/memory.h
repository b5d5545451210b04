// Zeroed memory on cache-line boundaries. Zeroing it also faults it in, ahead of any chunk.
#pragma once

#include <cstddef>
#include <vector>

#include "core/types.h"

namespace dilconv::cpu::stream {

class Memory {
 public:
  explicit Memory(Index bytes = 0) : lines_(ceil_div(bytes, sizeof(Line))) {}

  std::byte* data() { return reinterpret_cast<std::byte*>(lines_.data()); }
  const std::byte* data() const { return reinterpret_cast<const std::byte*>(lines_.data()); }
  Index bytes() const { return lines_.size() * sizeof(Line); }

 private:
  struct alignas(64) Line {
    std::byte bytes[64];
  };
  std::vector<Line> lines_;
};

}  // namespace dilconv::cpu::stream
