#include "direct/cpu/padded.h"

#include <numeric>

namespace torchops::direct {
namespace {

// Small items share a copy, so that there is work for every thread.
constexpr int64_t kBytesAtOnce = 4 << 20;
constexpr int64_t kValuesPerTask = 16384;
// A band also goes over a margin around it, so it should be this many times as large.
constexpr int64_t kMarginsPerBand = 16;
constexpr int64_t kNarrowestBand = 512;
constexpr int64_t kBandsPerThread = 4;

// The last axis, unless it is too short to fill the lanes and another is longer.
int lane_axis(const Grid& grid) {
  constexpr int64_t kLongEnough = 64;
  int best = grid.axes - 1;
  for (int axis = grid.axes - 2; axis >= 0 && grid.sizes[best] < kLongEnough; --axis) {
    if (grid.sizes[axis] >= 2 * grid.sizes[best]) best = axis;
  }
  return best;
}

// Scaling the guide first would round values that are far larger than their differences. So it
// gets only this power of two, and that only where kRemote would not be remote otherwise.
template <class T>
T exact_part(T scale) {
  if (scale >= 1e-6 && scale <= 1e6) return 1;
  return scale > 0 && std::isfinite(scale) ? std::ldexp(T{1}, std::ilogb(scale)) : 0;
}

}  // namespace

template <class T>
Padded<T>::Padded(const Window<T>& window, int other_lines)
    : window_(window), lines_(window.guide.count + other_lines), grid_(window.grid) {
  const int last = grid_.axes - 1;
  std::iota(axis_order_, axis_order_ + grid_.axes, 0);
  int* const moved = axis_order_ + lane_axis(grid_);
  std::rotate(moved, moved + 1, axis_order_ + grid_.axes);
  for (int axis = 0; axis <= last; ++axis) {
    grid_.sizes[axis] = window.grid.sizes[axis_order_[axis]];
  }
  for (int axis = last - 1; axis >= 0; --axis) {
    grid_.strides[axis] = rows_;
    rows_ *= grid_.sizes[axis];
  }

  for (int64_t item = 0; item < window.batch; ++item) {
    T scales[kMaxAxes];
    spatial_scales(item, scales);
    const T reach = window_reach(grid_.axes, scales);
    int64_t ahead = 0;
    for (int axis = 0; axis < last; ++axis) {
      ahead += steps_within(reach, scales[axis], grid_.sizes[axis]) * grid_.strides[axis];
    }
    rows_ahead_ = std::max(rows_ahead_, ahead);
    radius_ = std::max(radius_, steps_within(reach, scales[last], width()));
  }
  margin_ = round_up(radius_, Block<T>::kPartLanes);
  line_length_ = round_up(width(), Block<T>::kLanes) + 2 * margin_;
  const int64_t bands = ceil_div(width(), std::max(kNarrowestBand, kMarginsPerBand * margin_));
  band_width_ = round_up(ceil_div(width(), bands), Block<T>::kLanes);
  const int64_t item_size = rows_ * lines_ * line_length_;
  items_at_once_ = std::clamp<int64_t>(kBytesAtOnce / (item_size * sizeof(T)), 1, window.batch);
  values_ = Buffer<T>(items_at_once_ * item_size);
}

template <class T>
bool Padded<T>::is_own_guide(const Window<T>& window, const Channels& data) {
  for (int64_t item = 0; item < window.batch; ++item) {
    const T* scales = window.scales.of(item) + window.grid.axes;
    if (std::any_of(scales, scales + window.guide.count,
                    [](T scale) { return exact_part(scale) != 1; }))
      return false;
  }
  const Channels& guide = window.guide;
  return data.data == guide.data && data.count == guide.count &&
         data.batch_stride == guide.batch_stride && data.channel_stride == guide.channel_stride &&
         data.point_stride == guide.point_stride;
}

template <class T>
T Padded<T>::guide_scale(int64_t item, int channel) const {
  const T scale = window_.scales.of(item)[grid_.axes + channel];
  return exact_part(scale) > 0 ? scale / exact_part(scale) : 1;
}

template <class T>
void Padded<T>::spatial_scales(int64_t item, T* scales) const {
  for (int axis = 0; axis < grid_.axes; ++axis) {
    scales[axis] = window_.scales.of(item)[axis_order_[axis]];
  }
}

template <class T>
int64_t Padded<T>::bands_per_column(int64_t items) const {
  const int64_t for_threads = ceil_div(num_threads(), items * columns());
  const int64_t rounds = rows_ / (for_threads * kMarginsPerBand * (rows_ahead_ + 1));
  return std::min(for_threads * std::clamp<int64_t>(rounds, 1, kBandsPerThread), rows_);
}

template <class T>
void Padded<T>::run(const std::function<void(const Segment&)>& fill,
                    const std::function<void(const Band&)>& sum) const {
  const int64_t per_row = ceil_div(width(), kFilled);
  for (int64_t first = 0; first < window_.batch; first += items_at_once_) {
    const int64_t items = std::min(items_at_once_, window_.batch - first);
    const int64_t grain = kValuesPerTask / (lines_ * std::min<int64_t>(width(), kFilled));
    parallel_for(items * rows_ * per_row, grain, [&](int64_t begin, int64_t end) {
      for (int64_t index = begin; index < end; ++index) {
        if (index % 256 == 255) check_interrupt();
        const int64_t row = index / per_row;
        const int64_t start = index % per_row * kFilled;
        const Segment segment{first + row / rows_, row % rows_, start,
                              std::min<int64_t>(kFilled, width() - start)};
        fill_guide(segment);
        fill(segment);
      }
    });
    const int64_t bands = bands_per_column(items);
    parallel_tasks(items * bands * columns(), [&](int64_t task) {
      const int64_t column = task % columns();
      const int64_t band = task / columns() % bands;
      const int64_t begin = column * band_width_;
      sum({first + task / columns() / bands, rows_ * band / bands, rows_ * (band + 1) / bands,
           column, begin, std::min(band_width_, width() - begin)});
    });
  }
}

template <class T>
int64_t Padded<T>::first_point(const Segment& segment) const {
  int64_t point = segment.begin * step();
  int64_t row = segment.row;
  for (int axis = grid_.axes - 2; axis > 0; --axis) {
    point += row % grid_.sizes[axis] * window_.grid.strides[axis_order_[axis]];
    row /= grid_.sizes[axis];
  }
  return point + row * window_.grid.strides[axis_order_[0]];
}

template <class T>
bool Padded<T>::has_points(const Segment& segment, int64_t margin) const {
  if (!window_.mask.values) return true;
  const uint8_t* mask = window_.mask.of(segment.item) + first_point(segment);
  const int64_t end = std::min(segment.count + margin, width() - segment.begin);
  for (int64_t point = -std::min(margin, segment.begin); point < end; ++point) {
    if (mask[point * step()]) return true;
  }
  return false;
}

template <class T>
void Padded<T>::cover_masked(const Segment& segment, T value, T* __restrict values) const {
  if (!window_.mask.values) return;
  const uint8_t* mask = window_.mask.of(segment.item) + first_point(segment);
  const int64_t stride = step();
  for (int point = 0; point < segment.count; ++point) {
    const T given = values[point];
    values[point] = mask[point * stride] ? given : value;
  }
}

template <class T>
void Padded<T>::read(const Segment& segment, const Channels& from, int channel,
                     T* __restrict to) const {
  const T* first = from.at<const T>(segment.item, channel, first_point(segment));
  const int64_t stride = step() * from.point_stride;
  for (int point = 0; point < segment.count; ++point) {
    to[point] = first[point * stride];
  }
  cover_masked(segment, 0, to);
}

template <class T>
void Padded<T>::write(const Segment& segment, T* from, const Channels& to, int channel) const {
  cover_masked(segment, 0, from);
  T* __restrict first = to.at<T>(segment.item, channel, first_point(segment));
  const int64_t stride = step() * to.point_stride;
  for (int point = 0; point < segment.count; ++point) {
    first[point * stride] = from[point];
  }
}

// Also writes the padding of all lines.
template <class T>
void Padded<T>::fill_guide(const Segment& segment) const {
  const T* scales = window_.scales.of(segment.item) + grid_.axes;
  for (int index = 0; index < lines_; ++index) {
    T* const values = line(segment, index);
    const T padding = index == 0 ? static_cast<T>(kRemote) : 0;
    if (segment.begin == 0) std::fill(values - margin_, values, padding);
    if (segment.begin + segment.count == width()) {
      std::fill(values + segment.count, values + line_length_ - margin_ - segment.begin, padding);
    }
    if (index >= window_.guide.count) continue;
    read(segment, window_.guide, index, values);
    const T factor = exact_part(scales[index]);
    for (int point = 0; factor != 1 && point < segment.count; ++point) {
      values[point] *= factor;
    }
    if (index == 0) cover_masked(segment, padding, values);
  }
}

template class Padded<float>;
template class Padded<double>;

}  // namespace torchops::direct
