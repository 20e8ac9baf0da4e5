// The pairs of points in a band's windows. A weight serves both ends of its pair, so each row meets
// only the rows from itself on, and a run of taps along one of those at a time. The run's weights
// go to an array, from which both rows then gather: adding them to the far row one by one would
// make overlapping stores.
//
// Each row's sums are made in the order of the rows that it meets. A band also goes over the rows
// before it, for what they add to its own, so no result depends on where the bands end.
#pragma once

#include "direct/cpu/padded.h"

namespace torchops::direct {

// A value for each tap of a run, at each point of a band's row.
template <class T>
struct TapValues {
  T* first;
  int64_t stride;

  TORCHOPS_INLINE T* at(int tap, int64_t point) const { return first + tap * stride + point; }
  TORCHOPS_INLINE auto block(int64_t point) const {
    return [first = first + point, stride = stride](int tap) {
      return Block<T>::load(first + tap * stride);
    };
  }
};

// A run, as one of its two rows sees it.
template <class T>
struct RunEnd {
  int64_t row;
  int taps;
  const T* own;     // the row's first line
  const T* others;  // the other row's, at the first tap
  int64_t line_length;
  int64_t first_value;  // with `value_stride`, its view of an array of TapValues
  int64_t value_stride;

  TORCHOPS_INLINE TapValues<T> of(T* array) const { return {array + first_value, value_stride}; }

  // The channels of one block, from the line `first` on; and those of its taps.
  TORCHOPS_INLINE auto own_channels(int first, int64_t point) const {
    return [start = own + first * line_length + point, length = line_length](int channel) {
      return Block<T>::load(start + channel * length);
    };
  }

  TORCHOPS_INLINE auto other_channels(int first, int64_t point) const {
    return [start = others + first * line_length + point, length = line_length](
               int tap, int channel) { return Block<T>::load(start + channel * length + tap); };
  }
};

template <class T>
struct Run {
  RunEnd<T> near;
  RunEnd<T> far;
  int64_t first_offset;  // of its taps along the row
  T squared;             // the distance between the rows
  int64_t begin;         // the points of the near row that either end needs
  int64_t end;
};

template <class T>
class Pairs {
 public:
  static constexpr int kLanes = Block<T>::kLanes;

  // Each row gets `channels` sums.
  Pairs(const Window<T>& window, const Padded<T>& padded, const Band& band, int channels)
      : window_(window),
        padded_(padded),
        band_(band),
        channels_(channels),
        length_(round_up(band.count, kLanes)),
        margin_(round_up(padded.radius(), kLanes)),
        depth_(std::min(padded.rows_ahead() + 1, band.end_row - band.first_row)),
        sums_(depth_ * channels * length_),
        weights_(tap_array()) {
    padded.spatial_scales(band.item, scales_);
    for (int channel = 0; channel < window.guide.count; ++channel) {
      guide_scales_[channel] = padded.guide_scale(band.item, channel);
      shares_scale_ &= guide_scales_[channel] == guide_scales_[0];
    }
    std::fill_n(sums_.data(), depth_ * channels * length_, 0);
  }

  // Beyond the ends of the grid it stays 0.
  Buffer<T> tap_array() const {
    const Buffer<T> array(kTaps * (length_ + 2 * margin_));
    std::fill_n(array.data(), kTaps * (length_ + 2 * margin_), 0);
    return array;
  }

  T* weights() const { return weights_.data(); }
  bool holds(const RunEnd<T>& end) const {
    return band_.first_row <= end.row && end.row < band_.end_row;
  }
  int64_t length() const { return length_; }
  T* sums(int64_t row, int channel) const {
    return &sums_[(row % depth_ * channels_ + channel) * length_];
  }

  // Calls visit(run, its WindowRows) once a run has its weights, and finish(row) once a row of the
  // band has its sums. Those leave out each point's pair with itself.
  template <class Visit, class Finish>
  void for_each_run(Visit visit, Finish finish) const {
    const int64_t first_row = std::max<int64_t>(band_.first_row - padded_.rows_ahead(), 0);
    for (int64_t row = first_row; row < band_.end_row; ++row) {
      check_interrupt();
      if (padded_.has_points(band_.segment(row), margin_)) visit_runs(row, visit);
      if (row < band_.first_row) continue;
      finish(row);
      std::fill_n(sums(row, 0), channels_ * length_, 0);
    }
  }

  // Adds weights times the other row's `channels` lines, from `first_line` on, to the end's sums
  // from `first_sum` on. With `WithTotal`, the sum after those gets the weights.
  template <bool WithTotal>
  void add_sums(const RunEnd<T> end, int first_line, int channels, int first_sum) const {
    const TapValues<T> weights = end.of(weights_.data());
    T* const all = sums(end.row, first_sum);
    const int64_t length = length_;
    const auto add_group = [&]<int Size, bool Total>(int first) {
      for (int64_t point = 0; point < length; point += kLanes) {
        add_weighted<Size, Total>(end.taps, weights.block(point),
                                  end.other_channels(first_line + first, point),
                                  all + first * length + point, length);
      }
    };
    if (WithTotal && channels == 0) return add_group.template operator()<0, true>(0);
    for_each_group<5>(channels, [&]<int Size>(int first) {
      if (WithTotal && first + Size == channels)
        return add_group.template operator()<Size, WithTotal>(first);
      add_group.template operator()<Size, false>(first);
    });
  }

  // Folds `channels` lines of both rows into `array`, at each of the run's pairs:
  // start(tap, point), then combine(value, own, other, channel) for each, and finish(value, tap,
  // point).
  template <class Start, class Combine, class Finish>
  TORCHOPS_INLINE static void fold(const Run<T>& run, int own_line, int other_line, int channels,
                                   T* array, Start start, Combine combine, Finish finish) {
    const RunEnd<T> end = run.near;
    const TapValues<T> values = end.of(array);
    for_each_group<4>(channels, [&]<int Size>(int first) {
      const auto pass = [&](auto before, auto after) {
        for (int64_t point = run.begin, stop = run.end; point < stop; point += kLanes) {
          fold_channels<Size>(
              end.taps, [&](int tap) { return before(tap, point); },
              end.own_channels(own_line + first, point),
              end.other_channels(other_line + first, point),
              [&](Block<T> value, Block<T> own, Block<T> other, int channel) {
                return combine(value, own, other, first + channel);
              },
              [&](int tap, Block<T> value) {
                after(value, tap, point).store(values.at(tap, point));
              });
        }
      };
      if (Size == channels) return pass(start, finish);
      pass(
          [&](int tap, int64_t point) {
            return first == 0 ? start(tap, point) : Block<T>::load(values.at(tap, point));
          },
          [&](Block<T> value, int tap, int64_t point) {
            return first + Size == channels ? finish(value, tap, point) : value;
          });
    });
  }

 private:
  // The longest run. Its weights along a row of a few hundred points fit the L1 cache.
  static constexpr int kTaps = 12;
  // Weights beyond are 0, not subnormal, which is slow. A point's own weight is 1.
  static constexpr T kNegligible = sizeof(T) == 4 ? 80 : 600;

  template <class Visit>
  void visit_runs(int64_t row, Visit visit) const {
    WindowRows<T> rows(padded_.grid(), scales_, row);
    rows.for_each([&](int64_t shift, T squared, int64_t radius) {
      const int64_t other_row = row + shift;
      if (shift < 0 || other_row < band_.first_row ||
          (row < band_.first_row && other_row >= band_.end_row))
        return;
      int64_t offset = shift == 0 ? 1 : -radius;
      for (int64_t runs = ceil_div(radius + 1 - offset, kTaps); runs > 0; --runs) {
        if (runs % 64 == 0 || shift % 64 == 63) check_interrupt();
        const int taps = ceil_div(radius + 1 - offset, runs);
        const Run<T> run = make_run(row, other_row, offset, taps, squared);
        find_weights(run);
        visit(run, rows);
        offset += taps;
      }
    });
  }

  // The far end takes the taps backwards, so that for it too they lie one point apart.
  Run<T> make_run(int64_t row, int64_t other_row, int64_t first, int taps, T squared) const {
    const T* near = padded_.line(band_.segment(row), 0);
    const T* far = padded_.line(band_.segment(other_row), 0);
    const int64_t last = first + taps - 1;
    const int64_t stride = length_ + 2 * margin_;
    const int64_t line_length = padded_.line_length();
    const int64_t row_end = round_up(padded_.width(), kLanes) - band_.begin;
    return {{row, taps, near, far + first, line_length, margin_, stride},
            {other_row, taps, far, near - last, line_length, margin_ + (taps - 1) * stride - last,
             1 - stride},
            first,
            squared,
            -std::min(round_up(std::max<int64_t>(last, 0), kLanes), band_.begin),
            std::min(length_ + round_up(std::max<int64_t>(-first, 0), kLanes), row_end)};
  }

  void find_weights(const Run<T>& run) const {
    const T scale = shares_scale_ ? guide_scales_[0] : 1;
    const T unit = 1 / (scale * scale);
    T spatial[kTaps];  // squared distances, in the units of the guide's lines
    for (int tap = 0; tap < run.near.taps; ++tap) {
      const T distance = (run.first_offset + tap) * scales_[padded_.grid().axes - 1];
      spatial[tap] = (run.squared + distance * distance) * unit;
    }
    const auto weigh_by = [&](auto scaled) {
      fold(
          run, 0, 0, window_.guide.count, weights_.data(),
          [&](int tap, int64_t) { return Block<T>::all(spatial[tap]); },
          [=](Block<T> sum, Block<T> own, Block<T> other, int channel) {
            const Block<T> difference = scaled(other - own, channel);
            return sum + difference * difference;
          },
          [falloff = Falloff<T, 4>(kNegligible, scale)](Block<T> squared, int, int64_t) {
            return falloff(squared);
          });
    };
    if (shares_scale_) return weigh_by([](Block<T> difference, int) { return difference; });
    weigh_by([this](Block<T> difference, int channel) {
      return difference * Block<T>::all(guide_scales_[channel]);
    });
  }

  const Window<T>& window_;
  const Padded<T>& padded_;
  Band band_;
  int channels_;
  int64_t length_;  // of the band's rows, in whole blocks
  int64_t margin_;
  int64_t depth_;  // of the ring of rows whose sums are under way
  Buffer<T> sums_;
  Buffer<T> weights_;
  T scales_[kMaxAxes];
  T guide_scales_[kMaxAxes];
  bool shares_scale_ = true;  // Then it is applied once, to the sum over the channels.
};

}  // namespace torchops::direct
