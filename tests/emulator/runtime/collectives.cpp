#include "collectives.h"

#include <algorithm>
#include <bit>
#include <cstdio>
#include <cstring>

#include "scheduler.h"

namespace emulator {
namespace {

constexpr int kLanes = 32;

struct Lane {
  WarpOperation operation;
  unsigned mask;
  int source;
  uint64_t value;
  uint64_t result;
  uint64_t synced_at;
};

struct Warp {
  unsigned alive;
  unsigned waiting;
  Lane lanes[kLanes];
};

struct Barrier {
  const char* file;
  int line;
  int arrived;
  int votes;
  int result;
  uint64_t passed_at;
  int waiters[kMaxThreads];
};

Warp warps[kMaxThreads / kLanes];
Barrier barrier;
int alive_threads;
uint64_t now;

template <class Body>
void for_each_lane(unsigned lanes, Body body) {
  for (; lanes != 0; lanes &= lanes - 1) {
    body(std::countr_zero(lanes));
  }
}

uint64_t result_for(const Warp& warp, unsigned group, const Lane& own) {
  using enum WarpOperation;
  if (own.operation == kSync) return 0;
  if (own.operation == kShuffle) {
    return group >> own.source & 1 ? warp.lanes[own.source].value : kPoison;
  }
  const bool starts_at_zero =
      own.operation != kMinimum && own.operation != kMaximum && own.operation != kAnd;
  int64_t result = starts_at_zero ? 0 : own.value;
  for_each_lane(group, [&](int lane) {
    const int64_t value = warp.lanes[lane].value;
    // clang-format off
    switch (own.operation) {
      case kBallot: result |= value << lane; break;
      case kMatch: result |= int64_t{uint64_t(value) == own.value} << lane; break;
      case kSum: result += value; break;
      case kMinimum: result = std::min(result, value); break;
      case kMaximum: result = std::max(result, value); break;
      case kAnd: result &= value; break;
      case kOr: result |= value; break;
      default: result ^= value;
    }
    // clang-format on
  });
  return result;
}

// Completes the collective that lane `member` waits in, if all its other lanes are there too.
void release_if_complete(Warp& warp, int member) {
  const Lane& call = warp.lanes[member];
  const unsigned group = call.mask & warp.alive;
  if (group & ~warp.waiting) return;
  bool same_call = true;
  for_each_lane(group, [&](int lane) {
    same_call &= warp.lanes[lane].mask == call.mask && warp.lanes[lane].operation == call.operation;
  });
  if (!same_call) return;

  // Shuffles and votes promise nothing about memory.
  const bool orders_memory = call.operation == WarpOperation::kSync;
  now += orders_memory;
  warp.waiting &= ~group;
  for_each_lane(group, [&](int lane) {
    warp.lanes[lane].result = result_for(warp, group, warp.lanes[lane]);
    if (orders_memory) warp.lanes[lane].synced_at = now;
    wake((&warp - warps) * kLanes + lane);
  });
}

void release_barrier_if_complete() {
  if (barrier.arrived == 0 || barrier.arrived < alive_threads) return;
  std::for_each_n(barrier.waiters, barrier.arrived, wake);
  barrier.result = barrier.votes;
  barrier.arrived = barrier.votes = 0;
  barrier.passed_at = ++now;
}

}  // namespace

void begin_collectives() {
  alive_threads = block_size.x;
  for (int first = 0; first < alive_threads; first += kLanes) {
    warps[first / kLanes].alive = ~0u >> std::max(0, first + kLanes - alive_threads);
    warps[first / kLanes].waiting = 0;
  }
  barrier.arrived = barrier.votes = 0;
  barrier.passed_at = ++now;
}

void leave_collectives() {
  Warp& warp = warps[thread_index.x / kLanes];
  warp.alive &= ~(1u << thread_index.x % kLanes);
  for_each_lane(warp.waiting, [&](int lane) {
    if (warp.waiting >> lane & 1) release_if_complete(warp, lane);
  });
  --alive_threads;
  release_barrier_if_complete();
}

uint64_t warp_collective(WarpOperation operation, unsigned mask, uint64_t value, int source) {
  Warp& warp = warps[thread_index.x / kLanes];
  const int lane = thread_index.x % kLanes;
  if (!(mask >> lane & 1)) fail("lane %d is missing from its own mask %#x", lane, mask);
  Lane& own = warp.lanes[lane];
  own = {operation, mask, source, value, 0, own.synced_at};
  warp.waiting |= 1u << lane;
  release_if_complete(warp, lane);
  suspend();
  return own.result;
}

int block_barrier(const char* file, int line, bool vote) {
  if (barrier.arrived > 0 &&
      (line != barrier.line || (file != barrier.file && strcmp(file, barrier.file)))) {
    fail("divergent barrier: thread %d waits at %s:%d", barrier.waiters[0], barrier.file,
         barrier.line);
  }
  barrier.file = file;
  barrier.line = line;
  barrier.votes += vote;
  barrier.waiters[barrier.arrived++] = thread_index.x;
  release_barrier_if_complete();
  suspend();
  return barrier.result;
}

std::string describe_waits() {
  std::string description;
  for (unsigned first = 0; first < block_size.x && description.empty(); first += kLanes) {
    const Warp& warp = warps[first / kLanes];
    if (warp.waiting == 0) continue;
    const int lane = std::countr_zero(warp.waiting);
    char text[128];
    snprintf(text, sizeof(text), "thread %d waits for all of lanes %#x to make the same warp call",
             first + lane, warp.lanes[lane].mask);
    description = text;
  }
  if (barrier.arrived == 0) return description;
  return description + ", while thread " + std::to_string(barrier.waiters[0]) + " waits at " +
         barrier.file + ":" + std::to_string(barrier.line);
}

uint64_t barrier_clock() {
  return now;
}

bool happened_before(int thread, uint64_t time) {
  const int own = thread_index.x;
  if (thread == own || time < barrier.passed_at) return true;
  // Lenient where __syncwarp had a partial mask: it counts for the whole warp.
  return thread / kLanes == own / kLanes &&
         time < warps[own / kLanes].lanes[own % kLanes].synced_at;
}

}  // namespace emulator
