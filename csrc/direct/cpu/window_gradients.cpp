// The moments of each point's masses, which window.h derives.
#include "direct/cpu/pairs.h"

namespace torchops::direct {
namespace {

// Where the copy holds x, u and v.
struct Lines {
  int data;
  int cotangent;
  int normalizer;
};

template <class T>
class BandGradients {
 public:
  // `second_moments` is (batch, rows, columns, features), and starts at 0.
  BandGradients(const Window<T>& window, const Padded<T>& padded,
                const WindowGradients<T>& gradients, Lines lines, double* second_moments,
                const Band& band)
      : window_(window),
        padded_(padded),
        gradients_(gradients),
        lines_(lines),
        second_moments_(second_moments),
        band_(band),
        guides_(window.guide.count),
        pairs_(window, padded, band, 2 * guides_ + gradients.of_data.count),
        masses_(pairs_.tap_array()) {}

  void run() const {
    pairs_.for_each_run([&](const Run<T>& run, const WindowRows<T>& rows) { add_run(run, rows); },
                        [&](int64_t row) { finish(row); });
  }

 private:
  void add_run(const Run<T>& run, const WindowRows<T>& rows) const {
    for (const RunEnd<T>& end : {run.near, run.far}) {
      if (!pairs_.holds(end)) continue;
      pairs_.template add_sums<false>(end, lines_.cotangent, gradients_.of_data.count, 2 * guides_);
    }
    const bool counts_pairs = gradients_.of_scales && pairs_.holds(run.near);
    if (!gradients_.of_guide && !counts_pairs) return;
    find_masses(run);
    if (counts_pairs) {
      add_guide_moments<true>(run.near);
      add_spatial_moments(run, rows);
    } else if (pairs_.holds(run.near)) {
      add_guide_moments<false>(run.near);
    }
    if (gradients_.of_guide && pairs_.holds(run.far)) add_guide_moments<false>(run.far);
  }

  // Of each pair, in both directions together.
  void find_masses(const Run<T>& run) const {
    const RunEnd<T> end = run.near;
    const int channels = gradients_.cotangent.count;
    const int normalizer = lines_.normalizer;
    const TapValues<T> masses = end.of(masses_.data());
    const TapValues<T> weights = end.of(pairs_.weights());
    Pairs<T>::fold(
        run, lines_.cotangent, lines_.data, channels, masses_.data(),
        [=](int tap, int64_t point) {
          return end.own_channels(normalizer, point)(0) +
                 end.other_channels(normalizer, point)(tap, 0);
        },
        kAddProduct, [](Block<T> sum, int, int64_t) { return sum; });
    Pairs<T>::fold(
        run, lines_.data, lines_.cotangent, channels, masses_.data(),
        [=](int tap, int64_t point) { return masses.block(point)(tap); }, kAddProduct,
        [=](Block<T> sum, int tap, int64_t point) { return sum * weights.block(point)(tap); });
  }

  template <bool WithSecond>
  void add_guide_moments(const RunEnd<T> end) const {
    const TapValues<T> masses = end.of(masses_.data());
    const int64_t length = pairs_.length();
    for_each_group<WithSecond ? 2 : 3>(guides_, [&]<int Size>(int channel) {
      T* const first = pairs_.sums(end.row, channel);
      T* const second = pairs_.sums(end.row, guides_ + channel);
      for (int64_t point = 0; point < length; point += Block<T>::kLanes) {
        add_moments<Size, WithSecond>(
            end.taps, masses.block(point), end.own_channels(channel, point),
            end.other_channels(channel, point), first + point, second + point, length);
      }
    });
  }

  void add_spatial_moments(const Run<T>& run, const WindowRows<T>& rows) const {
    const int last = window_.grid.axes - 1;
    double* moments = moments_of(run.near.row);
    for (int tap = 0; tap < run.near.taps; ++tap) {
      const double mass = sum_of(run.near.of(masses_.data()).at(tap, 0));
      for (int axis = 0; axis <= last; ++axis) {
        const double offset = axis == last ? run.first_offset + tap : rows.offset(axis);
        moments[padded_.source_axis(axis)] += mass * offset * offset;
      }
    }
  }

  void finish(int64_t row) const {
    const Segment segment = band_.segment(row);
    for (int channel = 0; channel < gradients_.of_data.count; ++channel) {
      T* sums = pairs_.sums(row, 2 * guides_ + channel);
      std::transform(sums, sums + band_.count, padded_.line(segment, lines_.cotangent + channel),
                     sums, std::plus<>());
      padded_.write(segment, sums, gradients_.of_data, channel);
    }
    const T* scales = window_.scales.of(band_.item) + window_.grid.axes;
    for (int channel = 0; channel < guides_; ++channel) {
      moments_of(row)[window_.grid.axes + channel] = sum_of(pairs_.sums(row, guides_ + channel));
      if (!gradients_.of_guide) continue;
      T* sums = pairs_.sums(row, channel);
      const T factor = scales[channel] * padded_.guide_scale(band_.item, channel);
      std::transform(sums, sums + band_.count, sums, [=](T sum) { return sum * factor; });
      padded_.write(segment, sums, planes_of(gradients_.of_guide, guides_, window_.grid.points),
                    channel);
    }
  }

  T sum_of(const T* line) const {
    Block<T> total{};
    for (int64_t point = 0; point < pairs_.length(); point += Block<T>::kLanes) {
      total += Block<T>::load(line + point);
    }
    return total.sum();
  }

  double* moments_of(int64_t row) const {
    const int64_t segment = (band_.item * padded_.rows() + row) * padded_.columns() + band_.column;
    return second_moments_ + segment * window_.features();
  }

  const Window<T>& window_;
  const Padded<T>& padded_;
  const WindowGradients<T>& gradients_;
  Lines lines_;
  double* second_moments_;
  Band band_;
  int guides_;
  Pairs<T> pairs_;  // sums the guide's first moments, its second ones, and the data's gradient
  Buffer<T> masses_;
};

// u = g * gain and v = -<u, output>; unnormalised, u = g and v = 0.
template <class T>
void fill_cotangents(const Padded<T>& padded, const Segment& segment,
                     const WindowGradients<T>& gradients, Lines lines) {
  T gain[Padded<T>::kFilled];
  T output[Padded<T>::kFilled];
  T* __restrict normalizer = padded.line(segment, lines.normalizer);
  std::fill_n(normalizer, segment.count, 0);
  if (gradients.gain) {
    padded.read(segment, planes_of(gradients.gain, 1, padded.grid().points), 0, gain);
  }
  for (int channel = 0; channel < gradients.cotangent.count; ++channel) {
    T* __restrict cotangent = padded.line(segment, lines.cotangent + channel);
    padded.read(segment, gradients.cotangent, channel, cotangent);
    for (int point = 0; gradients.gain && point < segment.count; ++point) {
      cotangent[point] *= gain[point];
    }
    if (channel >= gradients.output.count) continue;
    padded.read(segment, gradients.output, channel, output);
    for (int point = 0; point < segment.count; ++point) {
      normalizer[point] -= cotangent[point] * output[point];
    }
  }
}

// The segments' moments are added in their own order, whichever threads made them.
template <class T>
void write_scale_gradients(const Window<T>& window, const Padded<T>& padded, const double* moments,
                           T* of_scales) {
  const int features = window.features();
  const int64_t segments = padded.rows() * padded.columns();
  for (int64_t item = 0; item < window.batch; ++item) {
    for (int feature = 0; feature < features; ++feature) {
      double total = 0;
      for (int64_t index = 0; index < segments; ++index) {
        total += moments[(item * segments + index) * features + feature];
      }
      // The guide's lines hold its values times scale / guide_scale.
      const double scale = window.scales.of(item)[feature];
      const bool is_guide = feature >= window.grid.axes && scale > 0;
      const double guide_scale =
          is_guide ? padded.guide_scale(item, feature - window.grid.axes) : 1;
      const double factor = is_guide ? guide_scale * guide_scale / scale : scale;
      of_scales[item * features + feature] = -total * factor;
    }
  }
}

}  // namespace

template <class T>
void window_gradients(const Window<T>& window, const WindowGradients<T>& gradients) {
  const int channels = gradients.cotangent.count;
  const bool needs_data = gradients.of_guide || gradients.of_scales;
  const int copied = needs_data && !Padded<T>::is_own_guide(window, gradients.data) ? channels : 0;
  const int cotangent_line = window.guide.count + copied;
  const Lines lines{copied ? window.guide.count : 0, cotangent_line, cotangent_line + channels};
  const Padded<T> padded(window, copied + channels + 1);
  const int64_t moment_count = window.batch * padded.rows() * padded.columns() * window.features();
  const Buffer<double> moments(moment_count);
  std::fill_n(moments.data(), moment_count, 0);
  const auto fill = [&](const Segment& segment) {
    for (int channel = 0; channel < copied; ++channel) {
      padded.read(segment, gradients.data, channel, padded.line(segment, lines.data + channel));
    }
    fill_cotangents(padded, segment, gradients, lines);
  };
  padded.run(fill, [&](const Band& band) {
    BandGradients<T>(window, padded, gradients, lines, moments.data(), band).run();
  });
  if (gradients.of_scales)
    write_scale_gradients(window, padded, moments.data(), gradients.of_scales);
}

template void window_gradients(const Window<float>&, const WindowGradients<float>&);
template void window_gradients(const Window<double>&, const WindowGradients<double>&);

}  // namespace torchops::direct
