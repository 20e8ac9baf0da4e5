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
        start_(row_ * (plan.geometry.classes + plan.geometry.gap)) {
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

  // For two visits, the front of a row is copied to shared memory all at once, each pack by the
  // thread that uses it. The rest is read twice, the second time newest first, from the L2 cache.
  template <Visit kVisit = Visit::kOnly, class A, class B, class Body>
  __device__ __forceinline__ void each(const A* a, const B* b, Body body) const {
    const int room = plan_.kept_packs * kWidth;
    const int kept = kVisit == Visit::kOnly ? 0 : min(plan_.kept_packs, packs_);
    A* const kept_a = cuda::dynamic_shared<A>() + row_in_block_ * room;
    B* const kept_b = reinterpret_cast<B*>(kept_a + (room << plan_.log2_rows));
    if constexpr (kVisit == Visit::kFirst) {
      for (int pack = rank_; pack < kept; pack += team_) {
        start_copy(kept_a + pack * kWidth, a + first_class(pack));
        if constexpr (kIsPresent<B>) start_copy(kept_b + pack * kWidth, b + first_class(pack));
      }
    }
    Spread<A, 1> loose_a{};
    Spread<B, 1> loose_b{};
    if (rank_ < loose_) {
      loose_a.load(a, loose_class(), 1);
      loose_b.load(b, loose_class(), 1);
    }

    constexpr int kBatch = kIsPresent<B> ? kPacksInFlight / 2 : kPacksInFlight;
    visit<kBatch, kVisit == Visit::kSecond>(a + head_, b + head_, kept, packs_, body);
    if constexpr (kVisit == Visit::kFirst) finish_copies();
    if constexpr (kVisit != Visit::kOnly) visit<2, false, A, B>(kept_a, kept_b, 0, kept, body);
    if (rank_ < loose_) body(loose_class(), loose_a.unpack(), loose_b.unpack());
  }

  template <class T, class Combine>
  __device__ __forceinline__ T reduce(T value, Combine combine) const {
    return reduce_neighbours(value, team_, combine);
  }

 private:
  static constexpr int kWidth = kPackWidth<Stored>;
  static constexpr int kPacksInFlight = 4;

  // Shares the packs [begin, end) among the team. Each thread loads a batch before it uses any.
  template <int kBatch, bool kBackwards, class A, class B, class Body>
  __device__ __forceinline__ void visit(const A* a, const B* b, int begin, int end,
                                        Body& body) const {
    const int step = kBackwards ? -team_ : team_;
    const auto exists = [&](int pack) { return kBackwards ? pack >= begin : pack < end; };
    const int first = begin + rank_;
    const int last = first + ((end - 1 - first) & -team_);
#pragma unroll 1
    for (int base = kBackwards ? last : first; exists(base); base += kBatch * step) {
      Pack<A, kWidth> packs_a[kBatch];
      Pack<B, kWidth> packs_b[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (!exists(base + i * step)) continue;
        packs_a[i] = load_pack<kWidth>(a, (base + i * step) * kWidth);
        packs_b[i] = load_pack<kWidth>(b, (base + i * step) * kWidth);
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (!exists(base + i * step)) continue;
        body(first_class(base + i * step), packs_a[i].unpack(), packs_b[i].unpack());
      }
    }
  }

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
