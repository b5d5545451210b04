#include "torch/autotune.h"

#include <algorithm>
#include <cmath>

namespace dilconv::ops {
namespace {

// Ratios to the best. A candidate whose estimate is past the first never runs, and one whose time
// is past the second leaves the race.
constexpr double kHopelessEstimate = 8;
constexpr double kContendingTime = 1.5;
// Timings vary by several percent from run to run.
constexpr double kClearWin = 0.9;
constexpr int kRounds = 4;
// Short kernels are timed in batches, so that the clock's own cost does not decide.
constexpr double kBatchSeconds = 1e-3;
constexpr int kMostCalls = 16;

// Returns the sound candidates.
std::vector<int> screen(const std::vector<double>& estimates, const Track& track,
                        std::vector<Outcome>& outcomes) {
  double cheapest = HUGE_VAL;
  for (const double estimate : estimates) {
    if (estimate > 0) cheapest = std::min(cheapest, estimate);
  }
  std::vector<int> sound;
  for (int i = 0; i < std::ssize(estimates); ++i) {
    if (!sound.empty() && estimates[i] > kHopelessEstimate * cheapest) {
      outcomes[i].dropped = "estimated too slow to be worth timing";
      continue;
    }
    const Verdict verdict = track.check(i);
    if (verdict == Verdict::sound) sound.push_back(i);
    if (verdict == Verdict::disagrees) outcomes[i].dropped = "its result disagrees";
    if (verdict == Verdict::out_of_memory) outcomes[i].dropped = "it does not fit in memory";
  }
  // The reference may have run only to give the right answer.
  if (sound.size() > 1 && estimates[sound[0]] > kHopelessEstimate * cheapest) {
    outcomes[sound[0]].dropped = "estimated too slow to be worth timing";
    sound.erase(sound.begin());
  }
  return sound;
}

}  // namespace

Standings race(const std::vector<double>& estimates, bool favoured, const Track& track) {
  Standings standings{-1, std::vector<Outcome>(estimates.size())};
  std::vector<Outcome>& outcomes = standings.outcomes;
  const auto time_of = [&](int i) { return outcomes[i].seconds.value_or(HUGE_VAL); };
  std::vector<int> contenders = screen(estimates, track, outcomes);
  if (contenders.empty()) return standings;

  int calls = 1;
  for (int round = 0; round == 0 || (round < kRounds && contenders.size() > 1); ++round) {
    for (const int i : contenders) {
      outcomes[i].seconds = std::min(time_of(i), track.seconds(i, calls));
    }
    standings.winner = std::ranges::min(contenders, {}, time_of);
    const double best = time_of(standings.winner);
    // One slow call must not put out the favourite.
    std::erase_if(contenders, [&](int i) {
      return time_of(i) > kContendingTime * best && !(favoured && i == 0 && round == 0);
    });
    calls = static_cast<int>(std::clamp(kBatchSeconds / best, 1.0, double{kMostCalls}));
  }
  if (favoured && time_of(standings.winner) > kClearWin * time_of(0)) standings.winner = 0;
  return standings;
}

}  // namespace dilconv::ops
