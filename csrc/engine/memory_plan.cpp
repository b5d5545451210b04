#include <numeric>
#include <utility>

#include "engine/schedule.h"

namespace dilconv::engine {

// The largest are placed first, each in the lowest gap among those that it lives beside.
std::size_t plan_memory(const std::vector<Call>& calls, int first,
                        const std::vector<std::size_t>& sizes, std::vector<std::size_t>& offsets) {
  const Index count = sizes.size();
  std::vector<Range> lives(count);
  for (Index c = 0; c < std::ssize(calls); ++c) {
    for (const int storage : calls[c].storages) {
      if (storage < first) continue;
      Range& life = lives[storage - first];
      life = {life.empty() ? c : life.begin, c + 1};
    }
  }
  std::vector<Index> owners(count);
  std::iota(owners.begin(), owners.end(), 0);
  for (Index c = 0; c < std::ssize(calls); ++c) {
    const std::vector<int>& sharers = calls[c].may_share;
    for (std::size_t i = 1; i < sharers.size(); ++i) {
      if (std::min(sharers[0], sharers[i]) < first) continue;
      const Index result = sharers[0] - first, owner = owners[sharers[i] - first];
      if (lives[result].begin != c || lives[owner].end != c + 1 || sizes[result] != sizes[owner])
        continue;
      owners[result] = owner;
      lives[owner].end = std::exchange(lives[result], Range{}).end;
      break;
    }
  }

  std::vector<Index> largest_first(count), placed;  // the latter by offset
  std::iota(largest_first.begin(), largest_first.end(), 0);
  std::ranges::stable_sort(largest_first, std::greater(), [&](Index s) { return sizes[s]; });
  offsets.assign(count, 0);
  const auto end_of = [&](Index s) -> std::size_t {
    return offsets[s] + round_up(sizes[s], kWorkspaceAlignment);
  };
  std::size_t total = 0;
  for (const Index s : largest_first) {
    if (lives[s].empty()) continue;
    for (const Index other : placed) {
      if (lives[other].end <= lives[s].begin || lives[s].end <= lives[other].begin) continue;
      if (end_of(s) <= offsets[other]) break;
      offsets[s] = std::max(offsets[s], end_of(other));
    }
    placed.insert(
        std::ranges::upper_bound(placed, offsets[s], {}, [&](Index i) { return offsets[i]; }), s);
    total = std::max(total, end_of(s));
  }
  for (Index s = 0; s < count; ++s) offsets[s] = offsets[owners[s]];
  return total;
}

}  // namespace dilconv::engine
