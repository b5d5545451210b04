// The autotuner's race: which candidates to run, how often, and who has won.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace dilconv::ops {

enum class Verdict { sound, disagrees, out_of_memory };

// Runs the candidates, which go by their positions.
struct Track {
  // Runs one once, which also warms it up. The first that fits in memory is the reference that
  // the others' results are compared with.
  std::function<Verdict(int candidate)> check;
  // The time of one call, averaged over several in a row.
  std::function<double(int candidate, int calls)> seconds;
};

struct Outcome {
  std::optional<double> seconds;  // its best time
  std::string dropped;            // or why it has none
};

struct Standings {
  int winner = -1;  // when none fits in memory
  std::vector<Outcome> outcomes;
};

// `estimates` are in seconds, and 0 for a candidate that has none. The most trusted comes first.
// If it is also `favoured`, only a clearly faster candidate beats it.
Standings race(const std::vector<double>& estimates, bool favoured, const Track& track);

}  // namespace dilconv::ops
