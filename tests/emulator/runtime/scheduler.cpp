#include "scheduler.h"

#include <algorithm>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <random>
#include <vector>

#include "backtrace.h"
#include "collectives.h"
#include "counts.h"
#include "shared_memory.h"

namespace emulator {

Index3 thread_index;
Index3 block_index;
Index3 block_size;
Index3 grid_size;

namespace {

struct Thread {
  Context context;  // Null until the thread starts.
  int stack;
};

KernelCall kernel_call;
Context scheduler;
Thread threads[kMaxThreads];
std::vector<int> ready;
std::vector<int> free_stacks;  // A thread that never waits hands its warm stack to the next.
unsigned finished;
bool failed;
char failure[512];
Backtrace failure_site;

std::mt19937 seeded_generator() {
  const char* seed = getenv("TORCHOPS_EMULATOR_SEED");
  return std::mt19937(seed ? atoi(seed) : 0);
}

// Runs on from launch to launch, so that a result which depends on the order does not repeat.
std::mt19937 generator = seeded_generator();

int take_random_ready_thread() {
  std::swap(ready[uint64_t{generator()} * ready.size() >> 32], ready.back());
  const int thread = ready.back();
  ready.pop_back();
  return thread;
}

void thread_main() {
  kernel_call.invoke(kernel_call.closure);
  leave_collectives();
  count_finished_thread();
  free_stacks.push_back(threads[thread_index.x].stack);
  ++finished;
  suspend();
}

void run_block() {
  begin_collectives();
  ready.resize(block_size.x);
  std::iota(ready.begin(), ready.end(), 0);
  std::fill_n(threads, block_size.x, Thread{});
  finished = 0;
  while (!ready.empty() && !failed) {
    thread_index.x = take_random_ready_thread();
    Thread& thread = threads[thread_index.x];
    if (thread.context == nullptr) {
      thread.stack = free_stacks.back();
      free_stacks.pop_back();
      thread.context = make_context(thread.stack, thread_main);
    }
    emulator_switch(&scheduler, thread.context);
  }
  poison_used_shared_memory();
}

}  // namespace

std::optional<std::string> run_grid(const KernelCall& call, unsigned blocks, unsigned threads) {
  kernel_call = call;
  grid_size = {blocks, 1, 1};
  block_size = {threads, 1, 1};
  failed = false;
  free_stacks.resize(threads);
  std::iota(free_stacks.begin(), free_stacks.end(), 0);
  std::vector<unsigned> order(blocks);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), generator);

  for (const unsigned block : order) {
    block_index.x = block;
    run_block();
    if (!failed && finished == threads) continue;
    const std::string place = "block " + std::to_string(block) + " of " + std::to_string(blocks);
    if (!failed) return "deadlock in " + place + ": " + describe_waits() + describe(call.kernel);
    return failure + (", in thread " + std::to_string(thread_index.x)) + " of " +
           std::to_string(threads) + ", " + place + describe(failure_site);
  }
  return std::nullopt;
}

bool is_kernel_parameter(const void* address) {
  return uintptr_t(address) - uintptr_t(kernel_call.closure) < kernel_call.closure_bytes;
}

void suspend() {
  emulator_switch(&threads[thread_index.x].context, scheduler);
}

void wake(int thread) {
  ready.push_back(thread);
}

void yield() {
  wake(thread_index.x);
  suspend();
}

void fail(const char* format, ...) {
  char message[sizeof(failure)];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(message, sizeof(message), format, arguments);
  va_end(arguments);
  if (!in_kernel()) {
    // Host code has no launch to fail, and the checks that end up here cannot throw.
    fprintf(stderr, "CUDA emulator: %s%s\n", message, describe(capture_backtrace()).c_str());
    abort();
  }
  std::copy_n(message, sizeof(message), failure);
  failure_site = capture_backtrace();
  failed = true;
  suspend();
  __builtin_unreachable();
}

}  // namespace emulator
