"""What importing torchops adds to importing torch."""

import statistics
import subprocess
import sys

SCRIPT = (
    "import time, torch; t = time.perf_counter(); import torchops; print(time.perf_counter() - t)"
)

if __name__ == "__main__":
    seconds = [float(subprocess.check_output([sys.executable, "-c", SCRIPT])) for _ in range(5)]
    print(f"\nImporting torchops after torch takes {statistics.median(seconds) * 1e3:.0f} ms")
