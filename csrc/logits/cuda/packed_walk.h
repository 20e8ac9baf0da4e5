// The walk over contiguous rows (plan.h lists its steps). A team of 1 to 1024 neighbouring threads
// takes a row in aligned 16-byte packs, several in flight per thread. The classes before the first
// pack and after the last go one to a thread, so odd widths such as 50257 run at full speed.
#pragma once

#include "common/cuda/dynamic_shared.h"
#include "logits/cuda/pack.h"
#include "logits/cuda/plan.h"
#include "logits/cuda/team.h"

namespace torchops::logits {

template <class Stored>
class PackedWalk {
 public:
  __device__ __forceinline__ explicit PackedWalk(const Plan& plan)
      : plan_(plan),
        team_(1 << plan.log2_team),
        rank_(threadIdx.x & (team_ - 1)),
        row_in_block_(threadIdx.x >> plan.log2_team),
        row_((static_cast<int64_t>(blockIdx.x) << plan.log2_rows) + row_in_block_),
        start_(row_ * plan.geometry.classes) {
    const int classes = has_row() ? plan.geometry.classes : 0;
    head_ = min(static_cast<int>(-start_ & (kWidth - 1)), classes);
    packs_ = static_cast<unsigned>(classes - head_) / kWidth;
    loose_ = classes - packs_ * kWidth;
  }

  __device__ __forceinline__ int64_t row() const { return row_; }
  __device__ __forceinline__ bool has_row() const { return row_ < plan_.geometry.outer; }
  __device__ __forceinline__ bool leads_row() const { return rank_ == 0 && has_row(); }
  // From here on, `each` visits nothing.
  __device__ __forceinline__ void skip_row() { packs_ = loose_ = 0; }

  template <class S>
  __device__ __forceinline__ const S* read(const S* array) const {
    return array + start_;
  }

  __device__ __forceinline__ void wait() const {}

  template <class S, class Reused>
  __device__ __forceinline__ S* write(S* array, const Reused*) const {
    return array + start_;
  }

  template <class S>
  __device__ __forceinline__ void flush(S*, const S*) const {}

  template <class S>
  __device__ __forceinline__ Compute<S> load(const S* row, int index) const {
    return cuda::widen(row[index]);
  }

  template <class S, int N>
  __device__ __forceinline__ void store(S* row, int first,
                                        const Values<Compute<S>, N>& values) const {
    if constexpr (N == 1) {
      row[first] = cuda::narrow<S>(values.at[0]);
    } else {
      *reinterpret_cast<Pack<S, N>*>(row + first) = Pack<S, N>(values);
    }
  }

  template <class S>
  __device__ __forceinline__ void store_zeros(S* row) const {
    for (int pack = rank_; pack < packs_; pack += team_) {
      store(row, first_class(pack), Values<Compute<S>, kWidth>{});
    }
    if (rank_ < loose_) store(row, loose_class(), Values<Compute<S>, 1>{});
  }

  // Between two visits, the front of a row stays in shared memory, each pack with the thread that
  // loaded it. The rest is read again while it is still in the L2 cache: first, and newest first.
  template <Visit kVisit = Visit::kOnly, class A, class B, class Body>
  __device__ __forceinline__ void each(const A* a, const B* b, Body body) const {
    Spread<A, 1> loose_a{};
    Spread<B, 1> loose_b{};
    if (rank_ < loose_) {
      loose_a.load(a, loose_class(), 1);
      loose_b.load(b, loose_class(), 1);
    }

    const int room = plan_.kept_packs;
    auto* const all_kept = cuda::dynamic_shared<Pack<A, kWidth>>();
    auto* const kept_a = all_kept + row_in_block_ * room;
    auto* const kept_b = kept_a + (room << plan_.log2_rows);
    constexpr int kBatch = kIsPresent<B> ? kPacksInFlight / 2 : kPacksInFlight;
    constexpr bool kBackwards = kVisit == Visit::kSecond;
    const int step = kBackwards ? -team_ : team_;
    const int last = rank_ + ((packs_ - 1 - rank_) & -team_);
    const auto exists = [&](int pack) { return kBackwards ? pack >= 0 : pack < packs_; };

#pragma unroll 1
    for (int base = kBackwards ? last : rank_; exists(base); base += kBatch * step) {
      Pack<A, kWidth> packs_a[kBatch];
      Pack<B, kWidth> packs_b[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int pack = base + i * step;
        if (!exists(pack)) continue;
        if (kVisit == Visit::kSecond && pack < room) {
          packs_a[i] = kept_a[pack];
          if constexpr (kIsPresent<B> && kVisit == Visit::kSecond) packs_b[i] = kept_b[pack];
        } else {
          packs_a[i] = load_pack<kWidth>(a, first_class(pack));
          packs_b[i] = load_pack<kWidth>(b, first_class(pack));
        }
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int pack = base + i * step;
        if (!exists(pack)) continue;
        if (kVisit == Visit::kFirst && pack < room) {
          kept_a[pack] = packs_a[i];
          if constexpr (kIsPresent<B> && kVisit == Visit::kFirst) kept_b[pack] = packs_b[i];
        }
        body(first_class(pack), packs_a[i].unpack(), packs_b[i].unpack());
      }
    }
    if (rank_ < loose_) body(loose_class(), loose_a.unpack(), loose_b.unpack());
  }

  template <class T, class Combine>
  __device__ __forceinline__ T reduce(T value, Combine combine) const {
    return reduce_neighbours(value, team_, combine);
  }

 private:
  static constexpr int kWidth = kPackWidth<Stored>;
  static constexpr int kPacksInFlight = 4;

  __device__ __forceinline__ int first_class(int pack) const { return head_ + pack * kWidth; }
  __device__ __forceinline__ int loose_class() const {
    return rank_ < head_ ? rank_ : rank_ + packs_ * kWidth;
  }

  const Plan& plan_;
  int team_;
  int rank_;
  int row_in_block_;
  int64_t row_;
  int64_t start_;
  int head_;  // Classes before the first pack.
  int packs_;
  int loose_;  // Classes in no pack.
};

}  // namespace torchops::logits
