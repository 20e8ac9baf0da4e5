// Runs a grid: one block at a time, one fiber per thread, both in random order.
#pragma once

#include <optional>
#include <string>

#include "emulator/core.h"
#include "fiber.h"

namespace emulator {

extern Index3 thread_index asm("emulator_thread_index");
extern Index3 block_index asm("emulator_block_index");
extern Index3 block_size asm("emulator_block_size");
extern Index3 grid_size asm("emulator_grid_size");

// Returns what went wrong, if anything did. Only one host thread may be in here.
std::optional<std::string> run_grid(const KernelCall& call, unsigned blocks, unsigned threads);

bool is_kernel_parameter(const void* address);

// Stops the calling thread until another one passes it to `wake`.
void suspend();
void wake(int thread);

}  // namespace emulator
