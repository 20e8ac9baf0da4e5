// The walks in which neighbouring threads take neighbouring rows (plan.h lists their steps), so
// that a short row needs no reduction across threads. With kStaged, the block first copies its
// rows to shared memory in 16-byte packs, whichever way they lie, and copies results back likewise.
#pragma once

#include "common/cuda/dynamic_shared.h"
#include "logits/cuda/pack.h"
#include "logits/cuda/plan.h"
#include "logits/cuda/team.h"

namespace torchops::logits {

template <bool kStaged>
class StridedWalk {
 public:
  __device__ __forceinline__ explicit StridedWalk(const Plan& plan)
      : plan_(plan),
        width_(1 << plan.log2_rows),
        column_(threadIdx.x & (width_ - 1)),
        rank_(threadIdx.x >> plan.log2_rows),
        free_(cuda::dynamic_shared<char>() +
              (plan.log2_team > 0 ? blockDim.x * sizeof(double) : 0)) {
    const Geometry& geometry = plan.geometry;
    int64_t first_row = static_cast<int64_t>(blockIdx.x) << plan.log2_rows;
    int64_t rows_left = geometry.rows() - first_row;
    if constexpr (!kStaged) {
      start_ = geometry.start(first_row + column_);
      stride_ = geometry.inner;
    } else if (geometry.inner == 1) {
      start_ = first_row * geometry.classes;
      stride_ = 1;
    } else {
      const int64_t slab = blockIdx.x / plan.tiles_per_slab;
      const int64_t place = static_cast<int64_t>(blockIdx.x % plan.tiles_per_slab)
                            << plan.log2_rows;
      first_row = slab * geometry.inner + place;
      rows_left = geometry.inner - place;
      start_ = slab * geometry.inner * geometry.classes + place;
      stride_ = width_;
    }
    row_ = first_row + column_;
    rows_ = rows_left < width_ ? static_cast<int>(rows_left) : width_;
    classes_ = has_row() ? geometry.classes : 0;
  }

  __device__ __forceinline__ int64_t row() const { return row_; }
  __device__ __forceinline__ bool has_row() const { return column_ < rows_; }
  __device__ __forceinline__ bool leads_row() const { return rank_ == 0 && has_row(); }
  // From here on, `each` visits nothing.
  __device__ __forceinline__ void skip_row() { classes_ = 0; }

  template <class S>
  __device__ __forceinline__ const S* read(const S* array) {
    if constexpr (kStaged && kIsPresent<S>) {
      S* const tile = new_tile<S>();
      const S* const source = array + start_;
      each_piece<S>([&](int near, int64_t far) { start_copy(tile + near, source + far); },
                    [&](int index) { tile[index] = source[index]; });
      return tile + place_in_tile();
    } else {
      return array + start_;
    }
  }

  __device__ __forceinline__ void wait() const {
    if constexpr (kStaged) {
      finish_copies();
      __syncthreads();
    }
  }

  template <class S, class Reused>
  __device__ __forceinline__ S* write(S* array, const Reused* reused) {
    if constexpr (!kStaged) {
      return array + start_;
    } else if constexpr (std::is_same_v<S, Reused>) {
      return const_cast<S*>(reused);
    } else {
      return new_tile<S>() + place_in_tile();
    }
  }

  template <class S>
  __device__ __forceinline__ void flush(S* array, const S* row) const {
    if constexpr (kStaged) {
      using Whole = Pack<S, kPackWidth<S>>;
      const S* const tile = row - place_in_tile();
      S* const target = array + start_;
      __syncthreads();
      each_piece<S>(
          [&](int near, int64_t far) {
            *reinterpret_cast<Whole*>(target + far) = load_pack<kPackWidth<S>>(tile, near);
          },
          [&](int index) { target[index] = tile[index]; });
    }
  }

  template <class S>
  __device__ __forceinline__ Compute<S> load(const S* row, int index) const {
    return cuda::widen(row[index * stride_]);
  }

  template <class S, int N>
  __device__ __forceinline__ void store(S* row, int first,
                                        const Values<Compute<S>, N>& values) const {
    for_each(values,
             [&](auto value, int i) { row[(first + i) * stride_] = cuda::narrow<S>(value); });
  }

  template <class S>
  __device__ __forceinline__ void store_zeros(S* row) const {
#pragma unroll 1
    for (int index = rank_; index < classes_; index += 1 << plan_.log2_team) {
      row[index * stride_] = S{};
    }
  }

  template <Visit = Visit::kOnly, class A, class B, class Body>
  __device__ __forceinline__ void each(const A* a, const B* b, Body body) const {
    // How many classes a thread loads before it uses the first. Global memory is further away.
    constexpr int kGroup = kStaged || sizeof(A) == 8 ? 4 : 8;
    const int grouped = classes_ & -kGroup;
    visit<kGroup>(a, b, rank_ * kGroup, grouped, body);
    visit<1>(a, b, grouped + rank_, classes_, body);
  }

  template <class T, class Combine>
  __device__ __forceinline__ T reduce(T value, Combine combine) const {
    return reduce_strided(value, width_, cuda::dynamic_shared<T>(), combine);
  }

 private:
  template <int N, class A, class B, class Body>
  __device__ __forceinline__ void visit(const A* a, const B* b, int begin, int end,
                                        Body& body) const {
#pragma unroll 1
    for (int first = begin; first < end; first += N << plan_.log2_team) {
      Spread<A, N> of_a;
      Spread<B, N> of_b;
      of_a.load(a, first, stride_);
      of_b.load(b, first, stride_);
      body(first, of_a.unpack(), of_b.unpack());
    }
  }

  template <class S>
  __device__ __forceinline__ S* new_tile() {
    S* const tile = reinterpret_cast<S*>(free_);
    free_ += sizeof(S) * plan_.geometry.classes * width_;
    return tile;
  }

  // A tile keeps the layout of the array: (rows, classes) or (classes, rows).
  __device__ __forceinline__ int place_in_tile() const {
    return plan_.geometry.inner == 1 ? column_ * plan_.geometry.classes : column_;
  }

  // Shares a tile among the block: `whole(offset in the tile, offset in the array)` for each pack,
  // and `single(offset in both)` for what is left at the end of an array of contiguous rows.
  template <class S, class Whole, class Single>
  __device__ __forceinline__ void each_piece(Whole whole, Single single) const {
    constexpr int kWidth = kPackWidth<S>;
    const Geometry& geometry = plan_.geometry;
    const int first = threadIdx.x * kWidth;
    const int step = blockDim.x * kWidth;
    if (geometry.inner == 1) {
      const int count = rows_ * geometry.classes;
      const int packed = count & -kWidth;
#pragma unroll 2
      for (int offset = first; offset < packed; offset += step) {
        whole(offset, offset);
      }
      if (static_cast<int>(threadIdx.x) < count - packed) single(packed + threadIdx.x);
    } else if (const int column = first & (width_ - 1); column < rows_) {
      int64_t far = (first >> plan_.log2_rows) * geometry.inner + column;
#pragma unroll 2
      for (int near = first; near < geometry.classes * width_; near += step) {
        whole(near, far);
        far += (step >> plan_.log2_rows) * geometry.inner;
      }
    }
  }

  const Plan& plan_;
  int width_;  // Rows that a block has room for.
  int rows_;   // Rows that this one has.
  int column_;
  int rank_;
  int classes_;
  int64_t row_;
  int64_t start_;  // In the arrays: of the tile if staged, else of the row.
  std::conditional_t<kStaged, int, int64_t> stride_;
  char* free_;  // Shared memory that no tile has yet.
};

}  // namespace torchops::logits
