// Source locations for error messages.
#pragma once

#include <string>

namespace emulator {

struct Backtrace {
  void* frames[8];
  int depth;
};

Backtrace capture_backtrace();

// One "\n  at file:line" for each frame outside the emulator; empty without addr2line.
std::string describe(const Backtrace& backtrace);
std::string describe(const void* function);

}  // namespace emulator
