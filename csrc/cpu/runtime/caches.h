// The caches of the processor that the program runs on.
#pragma once

#include <string>

#include "core/plan.h"

namespace dilconv::cpu {

// Read once. What the system does not report keeps the value that a Caches starts with.
const Caches& machine_caches();

// The caches that a Linux sysfs folder such as /sys/devices/system/cpu/cpu0 describes.
Caches read_caches(const std::string& processor_folder);

// What a worker's buffers can count on near its core, and one convolution in the last cache.
double core_cache_bytes(const Caches& caches);
double shared_cache_bytes(const Caches& caches);

// The cycles to move one byte of a buffer that is `footprint` bytes large, beyond the core's cache.
double cycles_per_byte(const Caches& caches, double footprint);

// Whether an operand of this size is unlikely to be in the core's cache, and so worth prefetching.
inline bool is_far(const Caches& caches, double bytes) {
  return bytes > 0.285 * core_cache_bytes(caches);
}

// The same for memory that is read once, as fast as it comes. A level 3 cache that is quick enough
// for blocks to spill into keeps up with that unaided.
inline bool is_past_near_caches(const Caches& caches, double bytes) {
  const bool spills = core_cache_bytes(caches) > caches.level2;
  return spills ? bytes > shared_cache_bytes(caches) : is_far(caches, bytes);
}

}  // namespace dilconv::cpu
