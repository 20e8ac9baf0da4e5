// What only Python can do for an operator: handle signals, and raise torch's own exceptions.
#pragma once

#include <string>

namespace torchops {

// On the main thread, runs the Python handlers of the signals that have arrived, at most ten times
// a second. If one raises, this throws, and the operator's caller gets the handler's exception.
void run_signal_handlers();

// The operator's caller gets what torchops/_harness/allocation.py raises. `shape` is as "2 x 3".
[[noreturn]] void throw_failed_allocation(const std::string& device, const std::string& shape,
                                          int element_bytes);

}  // namespace torchops
