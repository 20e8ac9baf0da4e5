// Ctrl-C, and any other signal that Python handles, during a long operator.
#pragma once

namespace torchops {

// On the main thread, runs the Python handlers of the signals that have arrived, at most ten times
// a second. If one raises, this throws, and the operator's caller gets the handler's exception.
void run_signal_handlers();

}  // namespace torchops
