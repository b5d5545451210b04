// Tiles with vectors along rows, for few or odd channels.
#pragma once

#include "cpu/conv/tiled/tiled_driver.h"
#include "cpu/conv/tiled/tiles.h"

namespace dilconv::cpu::tiled {

constexpr Index kMostRowChannels = 64;  // on either side, in a group

Candidate plan_along_rows(const Conv&, const Settings&, const Tile&, bool frozen);

}  // namespace dilconv::cpu::tiled
