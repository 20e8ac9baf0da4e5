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

// A pass makes this many rows at a time, so that each value that it reads serves them all.
constexpr int kRows = 4;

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

template <class T>
int64_t padded_length(int64_t count) {
  return round_up(count, 2 * Block<T>::kLanes);
}

// Both are padded, and `line` has zeros as far as the taps reach beyond that.
template <class T>
void convolve_line(const std::vector<T>& taps, const T* line, int64_t count, T* __restrict target) {
  using Values = Block<T>;
  constexpr int kLanes = Values::kLanes;
  const int64_t radius = taps.size() - 1;
  for (int64_t first = 0; first < count; first += 2 * kLanes) {
    const T* own = line + first;
    Values sums[2] = {};
    // The small weights come first, so that they are not rounded away.
    for (int64_t offset = radius; offset > 0; --offset) {
      const Values tap = Values::all(taps[offset]);
      sums[0] += tap * (Values::load(own - offset) + Values::load(own + offset));
      sums[1] += tap * (Values::load(own + kLanes - offset) + Values::load(own + kLanes + offset));
    }
    (sums[0] + Values::all(taps[0]) * Values::load(own)).store(target + first);
    (sums[1] + Values::all(taps[0]) * Values::load(own + kLanes)).store(target + first + kLanes);
    if (radius > 1024) check_interrupt();
  }
}

// Makes kRows rows of one block. `lines` are the rows from -radius to radius + kRows - 1, and
// `taps` run from -radius to radius.
template <class T>
TORCHOPS_INLINE void convolve_block(const T* taps, int64_t length, const T* const* lines,
                                    int64_t first, Block<T> (&sums)[kRows]) {
  const auto add_line = [&]<bool IsInside>(int64_t line) {
    const Block<T> values = Block<T>::load(lines[line] + first);
#pragma GCC unroll 4
    for (int row = 0; row < kRows; ++row) {
      if (IsInside || (line >= row && line - row < length))
        sums[row] += Block<T>::all(taps[line - row]) * values;
    }
  };
  int64_t line = 0;
#pragma GCC unroll 4
  for (; line < kRows - 1; ++line)
    add_line.template operator()<false>(line);
  for (; line < length; ++line)
    add_line.template operator()<true>(line);
  for (; line < length + kRows - 1; ++line)
    add_line.template operator()<false>(line);
}

// Convolves `rows` rows of `count` values, `stride` apart. fetch(row, slot) copies one to the ring.
template <class T, class Fetch>
void convolve_rows(const std::vector<T>& half, int64_t rows, int64_t count, Fetch fetch, T* output,
                   int64_t stride) {
  constexpr int kLanes = Block<T>::kLanes;
  std::vector<T> taps(half.rbegin(), half.rend() - 1);
  taps.insert(taps.end(), half.begin(), half.end());
  const int64_t radius = half.size() - 1;
  const int64_t depth = std::min(2 * radius + kRows, rows);
  const int64_t length = padded_length<T>(count) + kLanes;  // The slots must not share cache sets.
  const Buffer<T> ring((depth + 1) * length);  // The last slot stays 0, for rows outside the grid.
  std::fill_n(ring.data(), (depth + 1) * length, 0);
  std::vector<const T*> lines(2 * radius + kRows);
  int64_t fetched = 0;
  for (int64_t row = 0; row < rows; row += kRows) {
    if (row % 64 == 60) check_interrupt();
    for (; fetched < std::min(row + radius + kRows, rows); ++fetched) {
      fetch(fetched, &ring[fetched % depth * length]);
    }
    for (size_t line = 0; line < lines.size(); ++line) {
      const int64_t source = row - radius + static_cast<int64_t>(line);
      lines[line] = &ring[(source >= 0 && source < rows ? source % depth : depth) * length];
    }
    for (int64_t first = 0; first < count; first += kLanes) {
      Block<T> sums[kRows] = {};
      convolve_block(taps.data(), taps.size(), lines.data(), first, sums);
#pragma GCC unroll 4
      for (int next = 0; next < kRows; ++next) {
        if (row + next < rows)
          sums[next].store_first(output + (row + next) * stride + first, count - first);
      }
    }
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
  parallel_tasks(window.batch * sum.data.count * per_plane, [&](int64_t slice) {
    const int64_t item = slice / per_plane / sum.data.count;
    const int channel = slice / per_plane % sum.data.count;
    const int64_t first = slice % per_plane * rows * width;
    const std::vector<T> taps = taps_along(window, sum, item, grid.axes - 1);
    const int64_t margin = taps.size() - 1;
    std::vector<T> line(padded_length<T>(width) + 2 * margin);
    const auto fetch = [&](int64_t row, T* slot) {
      const T* values = sum.data.template at<const T>(item, channel, first + row * width);
      for (int64_t ahead = 0; ahead < std::min(width, kStrip); ahead += 64 / sizeof(T))
        __builtin_prefetch(values + 2 * width + ahead, 0, 2);
      T* __restrict copy = &line[margin];
      if (sum.factors.values) {
        const T* factors = sum.factors.of(item) + first + row * width;
        std::transform(values, values + width, factors, copy, std::multiplies<>());
      } else {
        std::copy_n(values, width, copy);
      }
      convolve_line(taps, &line[margin], width, slot);
    };
    convolve_rows(taps_along(window, sum, item, grid.axes - 2), rows, width, fetch,
                  sum.output.template at<T>(item, channel, first), width);
  });
}

template <class T>
void later_pass(const Window<T>& window, const SeparableSum<T>& sum, int axis) {
  const int64_t rows = window.grid.sizes[axis];
  const int64_t stride = window.grid.strides[axis];
  const int64_t per_plane = window.grid.points / (rows * stride);
  const int64_t strips = ceil_div(stride, kStrip);
  parallel_tasks(window.batch * sum.output.count * per_plane * strips, [&](int64_t task) {
    const int64_t plane = task / strips / per_plane;
    const int64_t item = plane / sum.output.count;
    const int64_t begin = task % strips * kStrip;
    const int64_t count = std::min(kStrip, stride - begin);
    T* const values = sum.output.template at<T>(item, plane % sum.output.count,
                                                task / strips % per_plane * rows * stride + begin);
    const auto fetch = [&](int64_t row, T* slot) {
      std::copy_n(values + row * stride, count, slot);
    };
    convolve_rows(taps_along(window, sum, item, axis), rows, count, fetch, values, stride);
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
