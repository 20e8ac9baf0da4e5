"""Builds the wheel with CUDA kernels for one major version of CUDA, and tries it.

It needs no GPU, and any torch will do. Unless that version's nvcc is on the PATH, micromamba
fetches it from conda-forge. The Python needs the `wheels` dependency group.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tools.native_build import BUILD, ROOT

# The first of each major version that knows Blackwell. A later one might need a newer libcudart
# than torch brings.
TOOLKITS = {"12": "12.8", "13": "13.0"}
CONDA_PACKAGES = ["cuda-nvcc-impl", "cuda-cudart-dev", "cuda-cccl"]
# The wheel uses the copies that the user's torch has loaded.
TORCHS_LIBRARIES = ["libtorch*", "libc10*", "libcudart*"]
MAX_MEBIBYTES = 20


def toolkit_environment(major: str) -> dict[str, str]:
    """The environment, with that version's nvcc first on the PATH."""
    nvcc, version = shutil.which("nvcc"), TOOLKITS[major]
    environment = {name: value for name, value in os.environ.items() if name != "CUDA_HOME"}
    if nvcc and f"release {version}," in subprocess.check_output([nvcc, "--version"], text=True):
        return environment
    home = BUILD / f"cuda-{version}"
    if not (home / "bin" / "nvcc").exists():
        if shutil.which("micromamba") is None:
            raise SystemExit(f"put nvcc {version} on the PATH, or micromamba, which fetches it")
        options = ["--yes", "--quiet", "--prefix", str(home), "--override-channels"]
        packages = ["--channel=conda-forge", f"cuda-version={version}", *CONDA_PACKAGES]
        subprocess.run(["micromamba", "create", *options, *packages], check=True)
    for name in ("libstdc++.so", "libgcc_s.so"):  # The linker would prefer these to the system's.
        (home / "lib" / name).unlink(missing_ok=True)
    path = os.pathsep.join([str(home / "bin"), *os.get_exec_path()])
    return environment | {"CUDA_HOME": str(home), "PATH": path}


def run_module(*arguments: str | Path, environment: dict[str, str] | None = None) -> None:
    environment = dict(environment or os.environ)
    # auditwheel looks for patchelf there.
    environment["PATH"] += os.pathsep + str(Path(sys.executable).parent)
    subprocess.run([sys.executable, "-m", *arguments], env=environment, check=True)


def build(major: str, scratch: Path) -> Path:
    """By way of the sdist, so that nothing of an earlier build gets in."""
    environment = toolkit_environment(major) | {"TORCHOPS_CUDA": major}
    for switch in ("TORCHOPS_CPU", "TORCH_CUDA_ARCH_LIST"):
        environment.pop(switch, None)
    environment["CUDA_VISIBLE_DEVICES"] = ""  # The wheel does not depend on this machine's GPUs.
    # setup.py checks what it needs. This check would also hold all of torch's own requirements.
    options = ["--no-isolation", "--skip-dependency-check", f"--outdir={scratch}"]
    run_module("build", *options, ROOT, environment=environment)
    (built,) = scratch.glob("*.whl")
    excluded = [f"--exclude={name}" for name in TORCHS_LIBRARIES]
    run_module("auditwheel", "repair", *excluded, "--wheel-dir", scratch / "repaired", built)
    (repaired,) = scratch.glob("repaired/*.whl")
    return repaired


def try_out(wheel: Path, scratch: Path) -> None:
    """Runs the CPU kernels under this Python's torch. If that is for this CUDA, both must load."""
    site = scratch / "site"
    run_module("pip", "install", "--quiet", "--no-deps", "--target", site, wheel)
    environment = os.environ | {"PYTHONPATH": str(site)}
    check = (
        "import torch, torchops; report = torchops.info(); print(report); assert report['cpu']; "
        "needed = f\"+cu{(torch.version.cuda or 'none').split('.')[0]}-\"; "
        f"assert bool(report['cuda']) == (needed in {wheel.name!r})"
    )
    for arguments in (["-c", check], [str(ROOT / "checks" / "probe.py")]):
        subprocess.run([sys.executable, *arguments], cwd=scratch, env=environment, check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("major", choices=TOOLKITS, help="the version of CUDA")
    parser.add_argument("--out", type=Path, default=ROOT / "dist", help="the wheel's folder")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        wheel = build(options.major, Path(folder))
        options.out.mkdir(parents=True, exist_ok=True)
        kept = shutil.copy(wheel, options.out)
        try_out(wheel, Path(folder))
    size = Path(kept).stat().st_size / 2**20
    if size > MAX_MEBIBYTES:
        raise SystemExit(f"{kept} has {size:.1f} MiB, and the limit is {MAX_MEBIBYTES}")
    print(f"Built {kept}: {size:.1f} MiB")


if __name__ == "__main__":
    main()
