#include "cpu/runtime/caches.h"

#ifdef __APPLE__
#include <sys/sysctl.h>
#endif

#include <bit>
#include <cctype>
#include <cstdio>
#include <cstdlib>

#include "cpu/runtime/isa.h"

namespace dilconv::cpu {
namespace {

constexpr double kMiB = 1 << 20;

struct Level {
  Index bytes = 0;  // 0: not reported
  Index cores = 1;  // that share it
};

Caches from_levels(Level first, Level second, Level third) {
  Caches caches;
  if (first.bytes > 0) caches.level1 = first.bytes;
  if (second.bytes > 0) caches.level2 = second.bytes / second.cores;
  // Where level 2 is the last, it is also what cores share.
  const Level last = third.bytes > 0 ? third : second;
  if (last.bytes > 0) {
    caches.level3 = last.bytes;
    caches.level3_cores = static_cast<int>(last.cores);
  }
  return caches;
}

// Empty if the file cannot be read.
std::string first_line(const std::string& path) {
  char line[4096] = "";
  if (std::FILE* file = std::fopen(path.c_str(), "r")) {
    if (!std::fgets(line, sizeof line, file)) line[0] = 0;
    std::fclose(file);
  }
  return line;
}

// The processors in a mask such as "00ff,000000ff"; at least 1.
Index count_processors(const std::string& mask) {
  Index count = 0;
  for (const unsigned char digit : mask) {
    if (!std::isxdigit(digit)) continue;
    count += std::popcount<unsigned>(digit <= '9' ? digit - '0' : std::tolower(digit) - 'a' + 10);
  }
  return std::max<Index>(count, 1);
}

#ifdef __APPLE__
Index system_number(const char* name) {
  Index value = 0;
  std::size_t size = sizeof value;
  return sysctlbyname(name, &value, &size, nullptr, 0) == 0 ? value : 0;
}

Caches detect() {
  return from_levels({system_number("hw.perflevel0.l1dcachesize")},
                     {system_number("hw.perflevel0.l2cachesize"),
                      std::max<Index>(system_number("hw.perflevel0.cpusperl2"), 1)},
                     {});
}
#else
Caches detect() { return read_caches("/sys/devices/system/cpu/cpu0"); }
#endif

}  // namespace

Caches read_caches(const std::string& processor_folder) {
  const Index threads_per_core =
      count_processors(first_line(processor_folder + "/topology/thread_siblings"));
  Level levels[3];
  for (int index = 0;; ++index) {
    const std::string cache = processor_folder + "/cache/index" + std::to_string(index);
    const int level = std::atoi(first_line(cache + "/level").c_str());
    if (level <= 0) break;
    if (level > 3 || first_line(cache + "/type").starts_with("Instruction")) continue;
    const Index kibibytes = std::atoi(first_line(cache + "/size").c_str());
    const Index threads = count_processors(first_line(cache + "/shared_cpu_map"));
    levels[level - 1] = {kibibytes * 1024, ceil_div(threads, threads_per_core)};
  }
  return from_levels(levels[0], levels[1], levels[2]);
}

const Caches& machine_caches() {
  static const Caches caches = [] {
    Caches found = detect();
    found.is_level3_slow = has_mesh();
    return found;
  }();
  return caches;
}

// Blocks much under 1 MiB copy so many halos that they are better off spilling into level 3. The
// upper bound keeps the memory promise.
double core_cache_bytes(const Caches& caches) {
  const double spill = caches.level3 / 8.0 / std::max(caches.level3_cores, 1);
  const double bytes = std::max<double>(caches.level2, std::min(caches.level2 + spill, kMiB));
  return 0.88 * std::clamp(bytes, kMiB / 16, 1.5 * kMiB);
}

// A virtual machine reports all of a cache that it shares with others, so a few cores never count
// on much.
double shared_cache_bytes(const Caches& caches) {
  const double share =
      std::min(0.28 * caches.level3, 4.5 * kMiB * std::max(caches.level3_cores, 2));
  return std::max(share, core_cache_bytes(caches));
}

double cycles_per_byte(const Caches& caches, double footprint) {
  const auto past = [&](double size) { return std::clamp(footprint / size - 0.5, 0.0, 1.0); };
  const double level3 = caches.is_level3_slow ? 8 : 3, memory = caches.is_level3_slow ? 12 : 10;
  return (level3 * past(core_cache_bytes(caches)) + memory * past(shared_cache_bytes(caches))) / 64;
}

}  // namespace dilconv::cpu
