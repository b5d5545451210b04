// The caches of the processor that the program runs on.
#pragma once

#include <string>

#include "core/plan.h"

namespace dilconv::cpu {

// Read once. What the system does not report keeps the value that a Caches starts with.
const Caches& machine_caches();

// The caches that a Linux sysfs folder such as /sys/devices/system/cpu/cpu0 describes.
Caches read_caches(const std::string& processor_folder);

}  // namespace dilconv::cpu
