// Who waits for whom in the running block, and which accesses that puts in order.
#pragma once

#include <cstdint>
#include <string>

namespace emulator {

void begin_collectives();

// As on hardware, nobody waits for a thread that has returned.
void leave_collectives();

std::string describe_waits();

// Advances at every barrier and every new block.
uint64_t barrier_clock();

// Whether a barrier lies between what `thread` did at `time` and the calling thread's present.
bool happened_before(int thread, uint64_t time);

}  // namespace emulator
