// What runs in place of tiles where they would not be exact enough: for integers, and for a weight
// gradient that outliers put in doubt. All of a problem's tiled plans share one.
#pragma once

#include "cpu/conv/tiled/counting.h"
#include "cpu/conv/tiled/tiled_driver.h"
#include "cpu/conv/tiled/tiles.h"

namespace dilconv::cpu::tiled {

class Fallbacks {
 public:
  Fallbacks(const Conv& conv, Settings settings);

  // Whether it could use a pass of F(2,2) and F(2,3) tiles, which count exactly up to a size.
  bool wants_counting_tiles() const { return wants_counting_tiles_; }
  void offer_counting_tiles(const Conv&, const Tile&, const Candidate&);

  void run(const Candidate& pass, const Buffers&, const Launch&) const;
  std::size_t workspace() const { return workspace_; }

 private:
  void run_weight_grad(const Candidate& pass, const Buffers&, const Launch&) const;

  bool forward_, wants_counting_tiles_;
  Counting counting_;
  Plan plain_;  // the cheapest that transforms nothing. It reads the weight itself.
  std::function<void(const Run&)> counting_tiles_;
  double largest_product_ = 0;  // of a weight and an input, for `counting_tiles_`
  std::size_t workspace_;
};

}  // namespace dilconv::cpu::tiled
