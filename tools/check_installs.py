"""Installs torchops in every supported way, each in a fresh environment outside the checkout, and
runs the filter, the losses and the CRF there, with gradients. For Linux.

torch comes from pip's own sources: for its CPU builds, set PIP_EXTRA_INDEX_URL to PyTorch's index.
"""

import json
import shutil
import sys
import tarfile
import tempfile
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from tools.checklist import argument_parser, expect, need, run, run_checks
from tools.installs.environments import Environment, Torch, find_second_python
from tools.installs.workshop import BUILD_TOOLS, CPU_TORCH, CUDA_TORCH, Workshop

OLDEST_TORCH = Torch("2.11.0", "cuda")
TORCHES = [
    Torch(torch.version, build)
    for torch in (OLDEST_TORCH, CPU_TORCH, CUDA_TORCH)
    for build in ("cpu", "cuda")
]
# The wheel has every library. The other ways of installing differ in all but the compiling.
ONE_LIBRARY = {"TORCHOPS_CPU": "baseline", "TORCHOPS_CUDA": "0"}
COMPILERS = r"(.*-)?(cc|gcc|c\+\+|g\+\+|clang|clang\+\+|nvcc)(-[\d.]+)?"


def probe(environment: Environment, home: Path | None = None) -> dict[str, Any]:
    report = environment.probe()
    home = home or environment.site_packages
    expect(Path(report["file"]).is_relative_to(home), f"imported {report['file']}, not {home}")
    expect(not report["warnings_at_import"], f"importing warned: {report['warnings_at_import']}")
    return report


def expect_native(report: dict[str, Any]) -> str:
    expect(report["cpu"], f"no native kernels: {report['cpu_reason']}")
    expect(not report["warnings_in_use"], f"using it warned: {report['warnings_in_use']}")
    return (
        f"{report['cpu']} kernels, built with torch {report['built_with_torch']}, "
        f"under torch {report['torch']} and Python {report['python']}"
    )


def expect_plain(report: dict[str, Any], reason: str) -> str:
    warnings = report["warnings_in_use"]
    expect(report["cpu"] is None, f"the {report['cpu']} kernels were loaded")
    expect(len(warnings) == 1 and reason in warnings[0], f"expected one warning, got {warnings}")
    return f"warned once: {warnings[0]}"


def wheel_from_sdist(workshop: Workshop) -> str:
    wheel = workshop.wheel()
    sources = workshop.sources()

    def files_in(folder: str) -> set[str]:
        paths = (sources / folder).rglob("*")
        return {str(path.relative_to(sources)) for path in paths if path.is_file()}

    for sdist in [] if workshop.is_wheel_given else wheel.parent.glob("*.tar.gz"):
        with tarfile.open(sdist) as tar:
            names = {member.name.partition("/")[2] for member in tar if member.isfile()}
        code = {name for name in names if name.startswith(("torchops/", "csrc/", "tests/"))}
        strays = code ^ (files_in("torchops") | files_in("csrc"))
        expect(not strays, f"the sdist lacks, or should not hold, {sorted(strays)}")
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if ".dist-info/" not in name}
        record = json.loads(archive.read("torchops/_build.json"))
    built = {f"torchops/{name}" for name in ["_build.json", *record["libraries"].values()]}
    strays = {name for name in names if not name.endswith("/")} ^ (files_in("torchops") | built)
    expect(not strays, f"the wheel lacks, or should not hold, {sorted(strays)}")

    environment = workshop.environment()
    environment.install(wheel)
    summary = expect_native(probe(environment))
    environment.run("-m", "pip", "uninstall", "--yes", "torchops")
    expect(not list(environment.site_packages.glob("torchops*")), "uninstalling left files behind")
    no_cuda = f" (no CUDA library: {record['no_cuda_reason']})" if record["no_cuda_reason"] else ""
    return f"{wheel.name} holds {', '.join(record['libraries'])}{no_cuda}; {summary}"


def wheel_under(torch: Torch, workshop: Workshop) -> str:
    environment = workshop.environment(torch)
    environment.install(workshop.wheel())
    report = probe(environment)
    torch.confirm(report)
    summary = expect_native(report)
    record = json.loads((environment.site_packages / "torchops" / "_build.json").read_text())
    if f"cpu_{report['capability']}" in record["libraries"]:
        expect(report["cpu"] == report["capability"], f"{report['capability']} was passed over")
    # Loading resolves every symbol, and needs no GPU.
    should_load = torch.build == "cuda" and "cuda" in record["libraries"]
    expect(bool(report["cuda"]) == should_load, f"the CUDA library: {report['cuda_reason']}")
    return summary + ("; the CUDA library loads" if should_load else "")


def second_python(workshop: Workshop, python: str | None = None) -> str:
    torch = Torch(OLDEST_TORCH.version, OLDEST_TORCH.build, python or find_second_python())
    return wheel_under(torch, workshop)


def git_isolated(workshop: Workshop) -> str:
    environment = workshop.environment()
    environment.variables |= ONE_LIBRARY
    environment.install(f"git+{workshop.sources().as_uri()}")
    return expect_native(probe(environment))


def git_not_isolated(workshop: Workshop) -> str:
    environment = workshop.environment()
    environment.hide("ninja")  # Only the environment's own is left, and that is not on the PATH.
    environment.install(*BUILD_TOOLS)
    url = f"git+{workshop.sources().as_uri()}"
    environment.variables |= ONE_LIBRARY
    log = environment.install("-v", "--no-build-isolation", url)
    expect("could not find ninja" not in log, "the environment's ninja was not used")
    return expect_native(probe(environment))


def editable(workshop: Workshop) -> str:
    environment, sources = workshop.environment(), workshop.sources()
    environment.install(*BUILD_TOOLS)
    environment.variables |= ONE_LIBRARY
    environment.install("--no-build-isolation", "--editable", sources)
    return expect_native(probe(environment, home=sources))


def no_ninja(workshop: Workshop) -> str:
    environment = workshop.environment()
    environment.hide("ninja")
    environment.install(BUILD_TOOLS[0])
    environment.variables |= ONE_LIBRARY
    log = environment.install("-v", "--no-build-isolation", workshop.sources())
    expect("could not find ninja" in log, "ninja was found after all")
    return expect_native(probe(environment))


def no_compiler(workshop: Workshop) -> str:
    environment, sources = workshop.environment(), workshop.sources()
    environment.hide(COMPILERS)
    environment.install(*BUILD_TOOLS)
    environment.install("--no-build-isolation", sources)
    expect_plain(probe(environment), "no C++ compiler was found")
    expect("cpu: None" in environment.run("-m", "torchops"), "the report does not say so")
    environment.install("--no-build-isolation", "--editable", sources)
    return expect_plain(probe(environment, home=sources), "no C++ compiler was found")


def compile_error(workshop: Workshop) -> str:
    environment, sources = workshop.environment(), workshop.sources()
    environment.install(*BUILD_TOOLS)
    with (sources / "csrc" / "bindings" / "tensors.h").open("a") as header:
        header.write("#error a planted mistake\n")
    log = environment.install("--no-build-isolation", sources, fails=True)
    expect("a planted mistake" in log, f"the compiler's message was not shown:\n{log}")
    expect(not list(environment.site_packages.glob("torchops*")), "something was installed")
    environment.variables |= {"TORCHOPS_CPU": "none", "TORCHOPS_CUDA": "0"}
    expect("TORCHOPS_CPU=none TORCHOPS_CUDA=0" in log, f"no way out was named:\n{log}")
    environment.install("--no-build-isolation", sources)
    expect_plain(probe(environment), "TORCHOPS_CPU=none")
    return "the install fails with the compiler's message, and the way out that it names works"


def workflow(workshop: Workshop) -> str:
    run([need("actionlint", "conda-forge's actionlint")], workshop.sources())
    return "actionlint finds no fault in .github/workflows"


CHECKS: dict[str, Callable[[Workshop], str]] = {
    "wheel": wheel_from_sdist,
    **{torch.name: partial(wheel_under, torch) for torch in TORCHES},
    "second-python": second_python,
    "git-isolated": git_isolated,
    "git": git_not_isolated,
    "editable": editable,
    "no-ninja": no_ninja,
    "no-compiler": no_compiler,
    "compile-error": compile_error,
    "workflow": workflow,
}


def main() -> int:
    def absolute(path: str) -> Path:
        return Path(path).resolve()

    parser = argument_parser(__doc__, list(CHECKS))
    parser.add_argument("--python", help="the second Python; default: the oldest other one found")
    parser.add_argument("--cache", type=absolute, help="keep each torch here: 5 GB a CUDA build")
    parser.add_argument("--wheel", type=absolute, help="check this wheel, and build none")
    parser.add_argument("--dist", type=absolute, help="keep the sdist and the wheel here")
    options = parser.parse_args()
    checks = CHECKS | {"second-python": partial(second_python, python=options.python)}
    with tempfile.TemporaryDirectory(prefix="torchops-installs-") as folder:
        workshop = Workshop(Path(folder).resolve(), options.cache, options.wheel)

        def check(name: str) -> str:
            workshop.clear()
            return checks[name](workshop)

        status = run_checks(options.checks, check, options.strict)
        if options.dist and (workshop.folder / "dist").exists():
            shutil.copytree(workshop.folder / "dist", options.dist, dirs_exist_ok=True)
    return status


if __name__ == "__main__":
    sys.exit(main())
