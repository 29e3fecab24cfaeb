// Lets TMA fetch a group's last elements of K in a K-grouped product, with zeros in place of the next group's.
#pragma once

#include "backends/common/meta.cuh"

namespace jc::hopper {

// The operands' maps have two dimensions along K with the same stride: a window of `width` elements, and where that
// window starts. What a box has outside the window arrives as zeros. Both operands are shifted alike, so it does not
// matter where in a stage the elements land. No window leaves the array. This file also compiles for the host.
struct KWindow {
  int start, k;  // the box's coordinates

  // This equals window_width in backends/hopper/launch.py. It is at most half of K, so one of the two placements below
  // always fits.
  static constexpr int width(int extent, int tile_k) { return least((extent + 1) / 2, tile_k); }

  // Returns the box for the elements from `first` on that come before `last`, up to a window's width of them.
  static JC_INLINE KWindow over(int first, int last, int extent, int tile_k) {
    const int most = width(extent, tile_k), terms = least(last - first, most);
    return first + most <= extent ? KWindow{first, terms - tile_k} : KWindow{first + terms - most, most - terms};
  }
};

}  // namespace jc::hopper
