"""The machine that the other figures belong to, and what importing torchops adds to torch."""

import statistics
import subprocess
import sys

from timing import describe, print_table

SCRIPT = (
    "import time, torch; t = time.perf_counter(); import torchops; print(time.perf_counter() - t)"
)

if __name__ == "__main__":
    seconds = [float(subprocess.check_output([sys.executable, "-c", SCRIPT])) for _ in range(5)]
    row = [describe("cpu"), statistics.median(seconds) * 1e3]
    print_table("Importing", ["Machine", "`import torchops` after torch, ms"], [row])
