// A pass along one axis streams rows through a ring that is as deep as its taps, so it can work in
// place. The first pass also convolves each row along the last axis, as it enters the ring.
#include <algorithm>
#include <vector>

#include "common/runtime.h"
#include "direct/cpu/block.h"
#include "direct/window_shape.h"

namespace torchops::direct {
namespace {

// The columns that a later pass takes at a time: enough for the hardware to prefetch them.
constexpr int64_t kStrip = 1024;

// The weights of the offsets 0, 1, 2 and so on; a negative offset has the same.
template <class T>
std::vector<T> taps_of(T scale, int64_t size, int power) {
  std::vector<T> taps(separable_radius(scale, size) + 1);
  for (size_t offset = 0; offset < taps.size(); ++offset) {
    const double distance = static_cast<double>(offset) * scale;
    taps[offset] = std::exp(-distance * distance / 2) * std::pow(offset, power);
  }
  return taps;
}

// target = the sum of taps[|offset|] * line(offset). Lines are padded to whole pairs of blocks.
template <class T, class Line>
void combine(const std::vector<T>& taps, int64_t count, Line line, T* __restrict target) {
  using Values = Block<T>;
  constexpr int kLanes = Values::kLanes;
  const int64_t radius = taps.size() - 1;
  for (int64_t first = 0; first < count; first += 2 * kLanes) {
    Values sums[2] = {};
    // The small weights come first, so that they are not rounded away.
    for (int64_t offset = radius; offset > 0; --offset) {
      const T* before = line(-offset) + first;
      const T* after = line(offset) + first;
      const Values tap = Values::all(taps[offset]);
      sums[0] += tap * (Values::load(before) + Values::load(after));
      sums[1] += tap * (Values::load(before + kLanes) + Values::load(after + kLanes));
    }
    const bool is_whole = first + 2 * kLanes <= count;
    T rest[2 * kLanes];
    for (int half = 0; half < 2; ++half) {
      const Values own = Values::load(line(0) + first + half * kLanes);
      (sums[half] + Values::all(taps[0]) * own)
          .store((is_whole ? target + first : rest) + half * kLanes);
    }
    if (!is_whole) std::copy_n(rest, count - first, target + first);
    if (radius > 1024) check_interrupt();
  }
}

template <class T>
int64_t padded_length(int64_t count) {
  return round_up(count, 2 * Block<T>::kLanes);
}

// Convolves `rows` rows of `count` values, `stride` apart. fetch(row, slot) copies one to the ring.
template <class T, class Fetch>
void convolve_rows(const std::vector<T>& taps, int64_t rows, int64_t count, Fetch fetch, T* output,
                   int64_t stride) {
  const int64_t radius = taps.size() - 1;
  const int64_t depth = std::min(2 * radius + 1, rows);
  const int64_t length = padded_length<T>(count);
  std::vector<T> ring((depth + 1) * length);  // The last slot stays 0, for rows outside the grid.
  std::vector<const T*> window(2 * radius + 1);
  int64_t fetched = 0;
  for (int64_t row = 0; row < rows; ++row) {
    if (row % 64 == 63) check_interrupt();
    for (; fetched < std::min(row + radius + 1, rows); ++fetched) {
      fetch(fetched, &ring[fetched % depth * length]);
    }
    std::rotate(window.begin(), window.begin() + 1, window.end());
    for (int64_t offset = row == 0 ? -radius : radius; offset <= radius; ++offset) {
      const bool exists = row + offset >= 0 && row + offset < rows;
      window[radius + offset] = &ring[(exists ? (row + offset) % depth : depth) * length];
    }
    combine(
        taps, count, [&](int64_t offset) { return window[radius + offset]; },
        output + row * stride);
  }
}

template <class T>
std::vector<T> taps_along(const Window<T>& window, const SeparableSum<T>& sum, int64_t item,
                          int axis) {
  if (axis < 0) return {1};
  return taps_of(window.scales.of(item)[axis], window.grid.sizes[axis], sum.powers[axis]);
}

// Along the last two axes, from the data to the output.
template <class T>
void first_pass(const Window<T>& window, const SeparableSum<T>& sum) {
  const Grid& grid = window.grid;
  const int64_t width = grid.sizes[grid.axes - 1];
  const int64_t rows = grid.axes > 1 ? grid.sizes[grid.axes - 2] : 1;
  const int64_t per_plane = grid.points / (rows * width);
  parallel_tasks(window.batch * sum.channels * per_plane, [&](int64_t slice) {
    const int64_t item = slice / per_plane / sum.channels;
    const std::vector<T> taps = taps_along(window, sum, item, grid.axes - 1);
    const int64_t margin = taps.size() - 1;
    std::vector<T> line(padded_length<T>(width) + 2 * margin);
    const auto fetch = [&](int64_t row, T* slot) {
      const T* values = sum.data + (slice * rows + row) * width;
      T* __restrict copy = &line[margin];
      if (sum.factors.values) {
        const T* factors = sum.factors.of(item) + (slice % per_plane * rows + row) * width;
        std::transform(values, values + width, factors, copy, std::multiplies<>());
      } else {
        std::copy_n(values, width, copy);
      }
      combine(taps, width, [&](int64_t offset) { return &line[margin + offset]; }, slot);
    };
    convolve_rows(taps_along(window, sum, item, grid.axes - 2), rows, width, fetch,
                  sum.output + slice * rows * width, width);
  });
}

template <class T>
void later_pass(const Window<T>& window, const SeparableSum<T>& sum, int axis) {
  const int64_t rows = window.grid.sizes[axis];
  const int64_t stride = window.grid.strides[axis];
  const int64_t per_item = sum.channels * window.grid.points / (rows * stride);
  const int64_t strips = ceil_div(stride, kStrip);
  parallel_tasks(window.batch * per_item * strips, [&](int64_t task) {
    const int64_t begin = task % strips * kStrip;
    const int64_t count = std::min(kStrip, stride - begin);
    T* const values = sum.output + task / strips * rows * stride + begin;
    const auto fetch = [&](int64_t row, T* slot) {
      std::copy_n(values + row * stride, count, slot);
    };
    convolve_rows(taps_along(window, sum, task / strips / per_item, axis), rows, count, fetch,
                  values, stride);
  });
}

}  // namespace

template <class T>
void separable_sum(const Window<T>& window, const SeparableSum<T>& sum) {
  if (window.grid.points == 0) return;
  first_pass(window, sum);
  for (int axis = window.grid.axes - 3; axis >= 0; --axis) {
    later_pass(window, sum, axis);
  }
}

template void separable_sum(const Window<float>&, const SeparableSum<float>&);
template void separable_sum(const Window<double>&, const SeparableSum<double>&);

}  // namespace torchops::direct
