import os

# Set before torch is imported. Parallel test workers share the cores, and threads that spin while
# they wait for one another would slow every test many times over.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
