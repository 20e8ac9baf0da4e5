#include "fiber.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>

#if defined(__x86_64__) && !defined(EMULATOR_PORTABLE_SWITCH)
#define EMULATOR_FAST_SWITCH
#else
#include <ucontext.h>
#endif

namespace emulator {
namespace {

char* reserve_stacks() {
  void* pool = mmap(nullptr, kMaxThreads * kStackBytes, PROT_READ | PROT_WRITE,
                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (pool == MAP_FAILED) {
    perror("the CUDA emulator could not reserve its stacks");
    abort();
  }
  for (int stack = 0; stack < kMaxThreads; ++stack) {
    mprotect(static_cast<char*>(pool) + stack * kStackBytes, getpagesize(), PROT_NONE);
  }
  return static_cast<char*>(pool);
}

}  // namespace

char* const stack_pool = reserve_stacks();

#ifdef EMULATOR_FAST_SWITCH

// Swaps the callee-saved registers and the stack. swapcontext would add a system call.
asm(R"(
  .pushsection .text
  .globl emulator_switch
  .hidden emulator_switch
  .type emulator_switch, @function
emulator_switch:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
  .popsection
)");

Context make_context(int stack, void (*entry)()) {
  constexpr int kSavedRegisters = 6;
  // Staggered, or every stack's top would compete for the same cache sets.
  char* top = stack_pool + (stack + 1) * kStackBytes - stack % 64 * 320;
  void** frame = reinterpret_cast<void**>(top);
  *--frame = nullptr;  // The return address of `entry`, which also aligns its frame.
  *--frame = reinterpret_cast<void*>(entry);
  return frame - kSavedRegisters;
}

#else

Context make_context(int stack, void (*entry)()) {
  static ucontext_t fresh;  // The scheduler enters each context before it makes the next.
  getcontext(&fresh);
  fresh.uc_stack.ss_sp = stack_pool + stack * kStackBytes;
  fresh.uc_stack.ss_size = kStackBytes;
  makecontext(&fresh, entry, 0);
  return &fresh;
}

void emulator_switch(Context* suspended, Context resumed) {
  ucontext_t here;
  *suspended = &here;
  swapcontext(&here, static_cast<ucontext_t*>(resumed));
}

#endif

}  // namespace emulator
