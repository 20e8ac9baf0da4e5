// Channels go through the lattice in panels: as many at a time as one table row holds.
#pragma once

#include <algorithm>
#include <vector>

#include "lattice/kernels.h"

namespace torchops::lattice {

struct Panel {
  int first;
  int count;
  int width;  // of its table's rows

  Channels of(const Channels& all) const { return all.part(first, count); }
};

// Each row keeps `spare` columns beside the channels. The first panel is the widest, and there is
// one even with no channels, so that every output is written.
template <class T>
std::vector<Panel> plan_panels(int channels, int spare = 0) {
  std::vector<Panel> panels;
  int first = 0;
  do {
    const int count = std::min(kMaxWidth<T> - spare, channels - first);
    visit_width<T>(count + spare, [&]<int Width>() { panels.push_back({first, count, Width}); });
    first += count;
  } while (first < channels);
  return panels;
}

}  // namespace torchops::lattice
