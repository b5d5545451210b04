// A fingerprint of memory, to tell whether it has changed. It is no defence against a forger.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace dilconv::engine {

using Digest = std::array<std::uint64_t, 2>;

Digest digest_of(const void* data, std::size_t bytes);

}  // namespace dilconv::engine
