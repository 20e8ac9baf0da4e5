// A copy of a window's inputs in which the sums need no bounds, strides or masks. Each row of the
// grid has a padded line for each channel. Padding and masked points hold zeros, and a guide value
// so remote that their weights are 0.
#pragma once

#include <algorithm>

#include "common/runtime.h"
#include "direct/cpu/block.h"
#include "direct/window_shape.h"

namespace torchops::direct {

// Scaled guide values stay below 1e11, and the square of this is finite.
constexpr double kRemote = 1e18;

// A stretch of one row.
struct Segment {
  int64_t item;
  int64_t row;
  int64_t begin;
  int64_t count;
};

// The same stretch of consecutive rows, which one task sums. Only the rows depend on the threads.
struct Band {
  int64_t item;
  int64_t first_row;
  int64_t end_row;
  int64_t column;  // numbers the stretches of a row
  int64_t begin;
  int64_t count;

  Segment segment(int64_t row) const { return {item, row, begin, count}; }
};

template <class T>
class Padded {
 public:
  // The most points that are filled at a time.
  static constexpr int kFilled = 512;

  // The guide's lines come first, and then `other_lines` for the caller to fill.
  Padded(const Window<T>& window, int other_lines);

  // Whether the guide's lines can serve as the data's too.
  static bool is_own_guide(const Window<T>& window, const Channels& data);

  // The copy's axes. The lanes run along the last, and the others' strides count rows.
  const Grid& grid() const { return grid_; }
  int source_axis(int axis) const { return axis_order_[axis]; }
  int64_t width() const { return grid_.sizes[grid_.axes - 1]; }
  int64_t rows() const { return rows_; }
  int64_t columns() const { return ceil_div(width(), band_width_); }
  int64_t line_length() const { return line_length_; }

  // How far any item's window reaches along a row, and over the rows that follow.
  int64_t radius() const { return radius_; }
  int64_t rows_ahead() const { return rows_ahead_; }

  // The scales of the copy's axes.
  void spatial_scales(int64_t item, T* scales) const;

  // What is left of a guide channel's scale, for its line's differences to be multiplied by.
  T guide_scale(int64_t item, int channel) const;

  T* line(const Segment& segment, int index) const {
    const int64_t row = segment.item % items_at_once_ * rows_ + segment.row;
    return values_.data() + (row * lines_ + index) * line_length_ + margin_ + segment.begin;
  }

  // Whether any point is present in a segment, or within `margin` of it.
  bool has_points(const Segment& segment, int64_t margin) const;

  // Copy a segment of one channel in and out, with 0 at masked points, in `from` too.
  void read(const Segment& segment, const Channels& from, int channel, T* to) const;
  void write(const Segment& segment, T* from, const Channels& to, int channel) const;

  // Takes the batch a few items at a time: first fills all their segments, and then sums their
  // bands.
  void run(const std::function<void(const Segment&)>& fill,
           const std::function<void(const Band&)>& sum) const;

 private:
  int64_t step() const { return window_.grid.strides[axis_order_[grid_.axes - 1]]; }
  int64_t first_point(const Segment& segment) const;
  int64_t bands_per_column(int64_t items) const;
  void fill_guide(const Segment& segment) const;
  void cover_masked(const Segment& segment, T value, T* values) const;

  const Window<T>& window_;
  int lines_;
  int axis_order_[kMaxAxes];
  Grid grid_;
  int64_t rows_ = 1;
  int64_t radius_ = 0;
  int64_t rows_ahead_ = 0;
  int64_t margin_;
  int64_t line_length_;
  int64_t band_width_;
  int64_t items_at_once_;
  Buffer<T> values_;
};

}  // namespace torchops::direct
