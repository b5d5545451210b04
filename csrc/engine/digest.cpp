#include "engine/digest.h"

#include <cstring>

namespace dilconv::engine {
namespace {

// Independent chains, so that it runs as fast as memory is read.
constexpr int kChains = 4;
constexpr std::size_t kRoundBytes = 16 * kChains;
// The fractions of the golden ratio and of the square root of 2.
constexpr std::uint64_t kFirstMask = 0x9e3779b97f4a7c15, kSecondMask = 0x6a09e667f3bcc909;

// Both halves of a wide product, so that every bit of either factor reaches every bit.
std::uint64_t stir(std::uint64_t state, std::uint64_t first, std::uint64_t second) {
  const auto product = static_cast<unsigned __int128>(first ^ kFirstMask) * (second ^ state);
  return (static_cast<std::uint64_t>(product) ^ static_cast<std::uint64_t>(product >> 64)) + state;
}

}  // namespace

Digest digest_of(const void* data, std::size_t bytes) {
  std::uint64_t chains[kChains], words[2 * kChains];
  for (int i = 0; i < kChains; ++i) chains[i] = kSecondMask * (2 * i + 1) + bytes;
  const auto take_round = [&] {
#pragma GCC unroll 4
    for (int i = 0; i < kChains; ++i) chains[i] = stir(chains[i], words[2 * i], words[2 * i + 1]);
  };
  const auto* next = static_cast<const char*>(data);
  for (; bytes >= kRoundBytes; bytes -= kRoundBytes, next += kRoundBytes) {
    __builtin_prefetch(next + 32 * kRoundBytes);
    std::memcpy(words, next, kRoundBytes);
    take_round();
  }
  std::memset(words, 0, kRoundBytes);
  if (bytes > 0) std::memcpy(words, next, bytes);
  take_round();
  return {stir(kSecondMask, chains[0], chains[1]), stir(kSecondMask, chains[2], chains[3])};
}

}  // namespace dilconv::engine
