// Barriers, shuffles and votes.
#pragma once

#include "emulator/language.h"

namespace emulator {

inline int lane() {
  return threadIdx.x % warpSize;
}

// Reads lane `source` of this lane's group of `width`, or its own value if there is none.
template <class T>
T shuffle(unsigned mask, T value, int64_t source, int width) {
  if (width < 1 || width > warpSize || (width & (width - 1))) fail("shuffle of width %d", width);
  const int from = source >= 0 && source < width ? (lane() & -width) + source : lane();
  return from_bits<T>(warp_collective(WarpOperation::kShuffle, mask, to_bits(value), from));
}

}  // namespace emulator

inline void __syncthreads(const char* file = __builtin_FILE(), int line = __builtin_LINE()) {
  emulator::block_barrier(file, line, false);
}

inline int __syncthreads_count(int vote, const char* file = __builtin_FILE(),
                               int line = __builtin_LINE()) {
  return emulator::block_barrier(file, line, vote);
}

inline int __syncthreads_or(int vote, const char* file = __builtin_FILE(),
                            int line = __builtin_LINE()) {
  return emulator::block_barrier(file, line, vote) != 0;
}

inline int __syncthreads_and(int vote, const char* file = __builtin_FILE(),
                             int line = __builtin_LINE()) {
  return emulator::block_barrier(file, line, !vote) == 0;
}

inline void __syncwarp(unsigned mask = 0xffffffff) {
  emulator::warp_collective(emulator::WarpOperation::kSync, mask, 0);
}

// The least that hardware promises.
inline unsigned __activemask() {
  return 1u << emulator::lane();
}

template <class T>
T __shfl_sync(unsigned mask, T value, int source, int width = warpSize) {
  return emulator::shuffle(mask, value, source & (width - 1), width);
}

// Hardware reads five bits of a distance or a lane mask.
template <class T>
T __shfl_up_sync(unsigned mask, T value, unsigned distance, int width = warpSize) {
  return emulator::shuffle(mask, value, (emulator::lane() & (width - 1)) - int(distance % 32),
                           width);
}

template <class T>
T __shfl_down_sync(unsigned mask, T value, unsigned distance, int width = warpSize) {
  return emulator::shuffle(mask, value, (emulator::lane() & (width - 1)) + distance % 32, width);
}

// A lane may read an earlier group, but not a later one.
template <class T>
T __shfl_xor_sync(unsigned mask, T value, int lane_mask, int width = warpSize) {
  const int own = emulator::lane();
  const int partner = own ^ (lane_mask & 31);
  return emulator::shuffle(mask, value, partner > (own | (width - 1)) ? own : partner, warpSize);
}

inline unsigned __ballot_sync(unsigned mask, int vote) {
  return emulator::warp_collective(emulator::WarpOperation::kBallot, mask, vote != 0);
}

inline int __any_sync(unsigned mask, int vote) {
  return __ballot_sync(mask, vote) != 0;
}

inline int __all_sync(unsigned mask, int vote) {
  return __ballot_sync(mask, !vote) == 0;
}

template <class T>
unsigned __match_any_sync(unsigned mask, T value) {
  return emulator::warp_collective(emulator::WarpOperation::kMatch, mask, emulator::to_bits(value));
}

#define EMULATOR_REDUCTION(name, operation, T)                                                  \
  inline T name(unsigned mask, T value) {                                                       \
    return emulator::warp_collective(emulator::WarpOperation::operation, mask, int64_t{value}); \
  }
EMULATOR_REDUCTION(__reduce_add_sync, kSum, int)
EMULATOR_REDUCTION(__reduce_add_sync, kSum, unsigned)
EMULATOR_REDUCTION(__reduce_min_sync, kMinimum, int)
EMULATOR_REDUCTION(__reduce_min_sync, kMinimum, unsigned)
EMULATOR_REDUCTION(__reduce_max_sync, kMaximum, int)
EMULATOR_REDUCTION(__reduce_max_sync, kMaximum, unsigned)
EMULATOR_REDUCTION(__reduce_and_sync, kAnd, unsigned)
EMULATOR_REDUCTION(__reduce_or_sync, kOr, unsigned)
EMULATOR_REDUCTION(__reduce_xor_sync, kXor, unsigned)
#undef EMULATOR_REDUCTION
