"""``python -m torchops`` prints the environment report."""

from torchops import info

if __name__ == "__main__":
    for name, value in info().items():
        if value is not None or not name.endswith("_reason"):
            print(f"{name}: {value}")
