// The messages of a term that the update does not slice itself, as one with a matrix. A thread
// holds a panel of its point's messages, and multiplies it by one block of the matrix after
// another.
#include "crf/cuda/inbox.h"

namespace torchops::crf {
namespace {

// Block (`to`, `from`) of the matrix, with zeros past the last class. A diagonal has been applied.
template <class T, int PerRow, int Width>
__device__ __forceinline__ void load_block(Piece<T> (&block)[Width][PerRow], const Inbox<T>& inbox,
                                           int classes, int to, int from) {
  constexpr int kLength = Piece<T>::kLength;
  for (int index = threadIdx.x; index < Width * Width; index += kTilePoints) {
    const int64_t row = to * Width + index / Width;
    const int column = from * Width + index % Width;
    T value = 0;
    if (row < classes && column < classes) {
      value = inbox.is_matrix ? inbox.compatibility[row * classes + column] : row == column;
    }
    block[index / Width][index % Width / kLength].values[index % kLength] = value;
  }
}

template <class T, int Width>
__global__ void __launch_bounds__(kTilePoints, 3)
    collect_messages(RepeatedGrid grid, EvenPanels panels, const __grid_constant__ Inbox<T> inbox,
                     T* messages, bool accumulate) {
  constexpr int kPerRow = lattice::kPieces<T, Width>;
  constexpr int kLength = Piece<T>::kLength;
  __shared__ PointTile<T, Width> tile;
  __shared__ Piece<T> block[Width][kPerRow];
  const TileSpan span(grid, panels.points);
  const bool exists = static_cast<int>(threadIdx.x) < span.count;
  for (int from = 0; from < panels.count; ++from) {
    inbox.deliver(tile, panels, from, span, false);
    __syncthreads();
    T received[Width];
#pragma unroll
    for (int column = 0; column < Width; ++column) {
      received[column] = tile.rows[threadIdx.x][column];
    }

    const int first = inbox.is_matrix ? 0 : from;
    const int end = inbox.is_matrix ? panels.count : from + 1;
    const bool adds = accumulate || (inbox.is_matrix && from > 0);
    for (int to = first; to < end; ++to) {
      load_block(block, inbox, panels.classes, to, from);
      __syncthreads();
      const int rows = exists ? min(Width, panels.classes - to * Width) : 0;
#pragma unroll 4
      for (int row = 0; row < rows; ++row) {
        T& message = messages[panels.place(span, to * Width + row)];
        const T before = adds ? message : 0;
        T sum = 0;
#pragma unroll
        for (int index = 0; index < kPerRow; ++index) {
          const Piece<T> factors = block[row][index];
#pragma unroll
          for (int lane = 0; lane < kLength; ++lane) {
            sum += factors.values[lane] * received[index * kLength + lane];
          }
        }
        message = before + sum;
      }
      __syncthreads();
    }
  }
}

}  // namespace

template <class T>
void collect(const EvenPanels& panels, const Inbox<T>& inbox, T* messages, bool accumulate) {
  const RepeatedGrid grid(panels.points, kTilePoints);
  lattice::visit_width<T>(panels.width, [&]<int Width>() {
    cuda::launch(collect_messages<T, Width>, grid.times(panels.batch, kTilePoints), grid, panels,
                 inbox, messages, accumulate);
  });
}

template void collect(const EvenPanels&, const Inbox<float>&, float*, bool);
template void collect(const EvenPanels&, const Inbox<double>&, double*, bool);

}  // namespace torchops::crf
