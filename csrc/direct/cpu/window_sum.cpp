// Each pair of points is weighed once, and adds to the sums at both its ends. A point itself, whose
// weight is 1, joins its sum when the row is finished.
#include "direct/cpu/pairs.h"

namespace torchops::direct {
namespace {

template <class T>
void sum_band(const Window<T>& window, const Padded<T>& padded, const WindowSum<T>& sum,
              int data_line, const Band& band) {
  const int channels = sum.data.count;
  const Pairs<T> pairs(window, padded, band, channels + 1);
  const auto add_run = [&](const Run<T>& run, const WindowRows<T>&) {
    for (const RunEnd<T>& end : {run.near, run.far}) {
      if (pairs.holds(end)) pairs.template add_sums<true>(end, data_line, channels, 0);
    }
  };
  const auto finish = [&](int64_t row) {
    const Segment segment = band.segment(row);
    T* __restrict gains = pairs.sums(row, channels);
    for (int64_t point = 0; point < band.count; ++point) {
      gains[point] = sum.normalize ? 1 / (gains[point] + 1) : 1;
    }
    for (int channel = 0; channel < channels; ++channel) {
      T* __restrict sums = pairs.sums(row, channel);
      const T* own = padded.line(segment, data_line + channel);
      for (int64_t point = 0; point < band.count; ++point) {
        sums[point] = (sums[point] + own[point]) * gains[point];
      }
      padded.write(segment, sums, sum.output, channel);
    }
    if (sum.gain) padded.write(segment, gains, planes_of(sum.gain, 1, window.grid.points), 0);
  };
  pairs.for_each_run(add_run, finish);
}

}  // namespace

template <class T>
void window_sum(const Window<T>& window, const WindowSum<T>& sum) {
  if (window.batch == 0 || window.grid.points == 0) return;
  const bool is_shared = !sum.factors.values && Padded<T>::is_own_guide(window, sum.data);
  const int copied = is_shared ? 0 : sum.data.count;
  const int data_line = is_shared ? 0 : window.guide.count;
  const Padded<T> padded(window, copied);
  Channels factors = planes_of(sum.factors.values, 1, window.grid.points);
  factors.batch_stride = sum.factors.stride;
  const auto fill = [&](const Segment& segment) {
    T scales[Padded<T>::kFilled];
    if (factors.data) padded.read(segment, factors, 0, scales);
    for (int channel = 0; channel < copied; ++channel) {
      T* line = padded.line(segment, data_line + channel);
      padded.read(segment, sum.data, channel, line);
      for (int point = 0; factors.data && point < segment.count; ++point) {
        line[point] *= scales[point];
      }
    }
  };
  padded.run(fill, [&](const Band& band) { sum_band(window, padded, sum, data_line, band); });
}

template void window_sum(const Window<float>&, const WindowSum<float>&);
template void window_sum(const Window<double>&, const WindowSum<double>&);

}  // namespace torchops::direct
