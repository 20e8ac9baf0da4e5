// A block slices its points' messages into shared memory, where each thread finds one point's. It
// adds the logits and takes the softmax in its registers. With one panel, as for up to 32 classes,
// neither the messages nor the scores ever go to memory.
#include <limits>

#include "common/cuda/math.h"
#include "crf/cuda/update.h"

namespace torchops::crf {
namespace {

using cuda::Math;

template <class T>
constexpr T kInfinity = std::numeric_limits<T>::infinity();

// One panel of a thread's point, with `padding` past the last class.
template <class T, int Width>
__device__ __forceinline__ void load_panel(T (&values)[Width], const T* array,
                                           const EvenPanels& panels, int panel,
                                           const TileSpan& span, T padding) {
  const T* first = array + panels.place(span, panel * Width);
#pragma unroll
  for (int column = 0; column < Width; ++column) {
    const bool exists = panel * Width + column < panels.classes;
    values[column] = exists ? first[column * panels.points] : padding;
  }
}

template <class T, int Width>
__device__ __forceinline__ void store_panel(const T (&values)[Width], T* array,
                                            const EvenPanels& panels, int panel,
                                            const TileSpan& span) {
  if (static_cast<int>(threadIdx.x) >= span.count) return;
  T* first = array + panels.place(span, panel * Width);
#pragma unroll
  for (int column = 0; column < Width; ++column) {
    if (panel * Width + column < panels.classes) first[column * panels.points] = values[column];
  }
}

template <class T, int Width>
__device__ __forceinline__ void store_rows(const T (&values)[Width], Piece<T>* rows,
                                           PointTile<T, Width>& tile, const EvenPanels& panels,
                                           int panel, const TileSpan& span) {
#pragma unroll
  for (int column = 0; column < Width; ++column) {
    tile.rows[threadIdx.x][column] = values[column];
  }
  __syncthreads();
  const int64_t first = (panel * panels.batch + span.batch) * panels.points + span.first;
  tile.store_pieces(rows + first * tile.kPerRow, span.count);
  __syncthreads();
}

// Writes one panel of the grid term's messages to this thread's row of `tile`, or adds it.
template <class T, int Width>
__device__ __forceinline__ void deliver_grid(PointTile<T, Width>& tile, const Update<T>& step,
                                             int panel, const TileSpan& span, bool adds) {
  const int point = min(static_cast<int>(threadIdx.x), span.count - 1);
  const T gain = step.grid.receiving.of(span.batch)[span.first + point];
  T filtered[Width];
  load_panel(filtered, step.grid.filtered, step.panels, panel, span, T{0});
#pragma unroll
  for (int column = 0; column < Width; ++column) {
    const int label = min(panel * Width + column, step.panels.classes - 1);
    T& message = tile.rows[threadIdx.x][column];
    message = (adds ? message : 0) + gain * (__ldg(step.grid.diagonal + label) * filtered[column]);
  }
}

// One panel of a thread's logits, less `peak`, plus their messages.
template <class T, int Width>
__device__ __forceinline__ void find_scores(T (&scores)[Width], const Update<T>& step,
                                            PointTile<T, Width>& tile, int panel,
                                            const TileSpan& span, T peak) {
  for (int index = 0; index < step.inbox_count; ++index) {
    step.inboxes[index].deliver(tile, step.panels, panel, span, index > 0);
  }
  __syncthreads();
  if (step.grid.filtered) deliver_grid(tile, step, panel, span, step.inbox_count > 0);
  load_panel(scores, step.logits, step.panels, panel, span, -kInfinity<T>);
  const bool in_tile = step.inbox_count > 0 || step.grid.filtered;
  const bool has_collected = step.has_collected && static_cast<int>(threadIdx.x) < span.count;
  const T* collected = step.output + step.panels.place(span, panel * Width);
#pragma unroll
  for (int column = 0; column < Width; ++column) {
    if (panel * Width + column >= step.panels.classes) continue;
    const T others = has_collected ? collected[column * step.panels.points] : 0;
    const T sliced = in_tile ? tile.rows[threadIdx.x][column] : 0;
    scores[column] = (scores[column] - peak) + (sliced + others);
  }
  __syncthreads();
}

// The most blocks that fit a multiprocessor's registers without spilling. One panel needs fewer.
template <class T, bool OnePanel>
constexpr int kBlocks = OnePanel && sizeof(T) == 4 ? 4 : 2;

template <class T, int Width, bool OnePanel>
__global__ void __launch_bounds__(kTilePoints, kBlocks<T, OnePanel>)
    update_tile(RepeatedGrid grid, const __grid_constant__ Update<T> step) {
  __shared__ PointTile<T, Width> tile;
  const EvenPanels& panels = step.panels;
  const TileSpan span(grid, panels.points);
  const int last = OnePanel ? 0 : panels.count - 1;
  const bool exists = static_cast<int>(threadIdx.x) < span.count;
  const int64_t point = span.batch * panels.points + span.first + threadIdx.x;
  const T peak = exists && !step.failed ? step.peaks[point] : 0;

  T scores[Width];
  T max = std::numeric_limits<T>::lowest();
  T total = 0;
  for (int panel = 0; panel <= last; ++panel) {
    find_scores(scores, step, tile, panel, span, peak);
    const T old_max = max;
#pragma unroll
    for (const T score : scores) {
      max = fmax(max, score);
    }
    total *= Math::exp(old_max - max);
#pragma unroll
    for (const T score : scores) {
      total += Math::exp(score - max);
    }
    if (panel < last) store_panel(scores, step.output, panels, panel, span);
  }
  if (exists && step.failed) {
    step.peaks[point] = max;
    if (!(total > 0)) atomicExch(step.failed, 1);
  }

  if (step.result == Result::kScores) {  // They are log Q with nothing taken away.
    max = 0;
    total = 1;
  }
  const bool log = step.result != Result::kProbabilities;
  const T normaliser = log ? Math::log(total) : 1 / total;
  for (int panel = last; panel >= 0; --panel) {
    if (exists && panel < last) {
      load_panel(scores, step.output, panels, panel, span, -kInfinity<T>);
    }
#pragma unroll
    for (T& score : scores) {
      score = log ? (score - max) - normaliser : Math::exp(score - max) * normaliser;
    }
    if (step.planes) store_panel(scores, step.planes, panels, panel, span);
    if (step.rows) store_rows(scores, step.rows, tile, panels, panel, span);
  }
}

template <class T, int Width>
__global__ void __launch_bounds__(kTilePoints)
    pack_tile(RepeatedGrid grid, EvenPanels panels, const T* probabilities, Piece<T>* rows) {
  __shared__ PointTile<T, Width> tile;
  const TileSpan span(grid, panels.points);
  for (int panel = 0; panel < panels.count; ++panel) {
    T values[Width];
    load_panel(values, probabilities, panels, panel, span, T{0});
    store_rows(values, rows, tile, panels, panel, span);
  }
}

}  // namespace

template <class T>
void update(const Update<T>& step) {
  const RepeatedGrid grid(step.panels.points, kTilePoints);
  lattice::visit_width<T>(step.panels.width, [&]<int Width>() {
    const auto kernel =
        step.panels.count == 1 ? update_tile<T, Width, true> : update_tile<T, Width, false>;
    cuda::launch(kernel, grid.times(step.panels.batch, kTilePoints), grid, step);
  });
}

template <class T>
void pack(const EvenPanels& panels, const T* probabilities, Piece<T>* rows) {
  const RepeatedGrid grid(panels.points, kTilePoints);
  lattice::visit_width<T>(panels.width, [&]<int Width>() {
    cuda::launch(pack_tile<T, Width>, grid.times(panels.batch, kTilePoints), grid, panels,
                 probabilities, rows);
  });
}

template void update(const Update<float>&);
template void update(const Update<double>&);
template void pack(const EvenPanels&, const float*, Piece<float>*);
template void pack(const EvenPanels&, const double*, Piece<double>*);

}  // namespace torchops::crf
