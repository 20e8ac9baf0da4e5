"""Installs torchops in every supported way, each in a fresh environment outside the checkout, and
runs the filter, the losses and the CRF there, with gradients.

torch comes from pip's own sources: for its CPU builds, set PIP_EXTRA_INDEX_URL to PyTorch's index.
"""

import json
import shutil
import tarfile
import zipfile
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from checks.commands import ROOT, need, run
from checks.environments import Environment, Torch, find_second_python
from tools import guides

OLDEST_TORCH = Torch("2.11.0", "cuda")
CPU_TORCH = Torch("2.13.0", "cpu")
CUDA_TORCH = Torch("2.14.1", "cuda")
TORCHES = [
    Torch(torch.version, build)
    for torch in (OLDEST_TORCH, CPU_TORCH, CUDA_TORCH)
    for build in ("cpu", "cuda")
]
SETUPTOOLS = "setuptools>=77"  # As docs/install.md has it.
# The wheel has every library. The other ways of installing differ in all but the compiling.
ONE_LIBRARY = {"TORCHOPS_CPU": "baseline", "TORCHOPS_CUDA": "0"}
GUIDES_NEED = ["accelerate", "matplotlib", "scikit-image", "scikit-learn", "transformers"]
COMPILERS = r"(.*-)?(cc|gcc|c\+\+|g\+\+|clang|clang\+\+|nvcc)(-[\d.]+)?"


def temporary_folder():
    """Unlike tmp_path, it is removed at once: it may hold several GB."""
    with TemporaryDirectory(prefix="torchops-installs-") as folder:
        yield Path(folder).resolve()


scratch = pytest.fixture(temporary_folder, name="scratch")
shared = pytest.fixture(temporary_folder, name="shared", scope="module")


def copy_sources(copy):
    """A repository whose one commit is the working tree, less what git ignores."""
    listing = run(["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"])
    for name in listing.split("\0"):
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    settings = ["-c", "user.name=torchops", "-c", "user.email=", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], ["commit", "--no-verify", "-m", "Snapshot"]):
        run(["git", *settings, *command], copy)
    return copy


@pytest.fixture
def sources(scratch):
    return copy_sources(scratch / "sources")


@pytest.fixture(scope="module")
def environment_with(pytestconfig, shared):
    def environment_with(torch, folder):
        environment = Environment(folder / torch.name, torch.python)
        is_reused = torch in (CPU_TORCH, CUDA_TORCH)
        cache = pytestconfig.getoption("torch_cache") or (shared if is_reused else folder)
        environment.share(torch.fetch(cache, environment))
        return environment

    return environment_with


@pytest.fixture
def environment(environment_with, scratch):
    """With a CPU build of torch, if pip can find one."""
    try:
        return environment_with(CPU_TORCH, scratch)
    except pytest.skip.Exception:
        return environment_with(CUDA_TORCH, scratch)


@pytest.fixture(scope="module")
def wheel(pytestconfig, environment_with, shared):
    """Built from the sdist, with the default switches and a CUDA build of torch."""
    if given := pytestconfig.getoption("wheel"):
        return given
    sources = copy_sources(shared / "sources")
    # What an earlier build in place leaves among the sources.
    for stale in ("torchops/_cpu_stale.abi3.so", "torchops/_build.json", "csrc/stale.o"):
        (sources / stale).write_text("stale")
    builder = environment_with(CUDA_TORCH, shared)
    builder.install(SETUPTOOLS, "ninja", "build")
    # With neither --sdist nor --wheel, this makes the sdist and then the wheel out of it.
    builder.run("-m", "build", "--no-isolation", "--outdir", shared / "dist", sources)
    if kept := pytestconfig.getoption("keep_dist"):
        shutil.copytree(shared / "dist", kept, dirs_exist_ok=True)
    (built,) = shared.glob("dist/*.whl")
    return built


def probe(environment, home=None):
    report = environment.probe()
    print(report)  # for -rA
    assert Path(report["file"]).is_relative_to(home or environment.site_packages)
    assert not report["warnings_at_import"]
    return report


def assert_native(report):
    assert report["cpu"], report["cpu_reason"]
    assert not report["warnings_in_use"]


def assert_plain(report, reason):
    assert report["cpu"] is None
    (warning,) = report["warnings_in_use"]
    assert reason in warning


def files_in(root, folder):
    return {str(path.relative_to(root)) for path in (root / folder).rglob("*") if path.is_file()}


def test_the_wheel_and_the_sdist_hold_the_package_only(wheel, sources, pytestconfig):
    if not pytestconfig.getoption("wheel"):
        (sdist,) = wheel.parent.glob("*.tar.gz")
        with tarfile.open(sdist) as tar:
            names = {member.name.partition("/")[2] for member in tar if member.isfile()}
        code = {name for name in names if name.startswith(("torchops/", "csrc/", "tests/"))}
        assert code == files_in(sources, "torchops") | files_in(sources, "csrc")
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if ".dist-info/" not in name}
        record = json.loads(archive.read("torchops/_build.json"))
    built = {f"torchops/{name}" for name in ["_build.json", *record["libraries"].values()]}
    files = {name for name in names if not name.endswith("/")}
    assert files == files_in(sources, "torchops") | built


def test_the_wheel_installs_and_uninstalls(wheel, environment):
    environment.install(wheel)
    assert_native(probe(environment))
    environment.run("-m", "pip", "uninstall", "--yes", "torchops")
    assert not list(environment.site_packages.glob("torchops*"))


def assert_wheel_works(wheel, torch, environment):
    environment.install(wheel)
    report = probe(environment)
    assert report["torch"].partition("+")[0] == torch.version
    assert bool(report["torch_cuda"]) == (torch.build == "cuda")
    assert_native(report)
    record = json.loads((environment.site_packages / "torchops" / "_build.json").read_text())
    if f"cpu_{report['capability']}" in record["libraries"]:
        assert report["cpu"] == report["capability"]
    # Loading resolves every symbol, and needs no GPU.
    should_load = torch.build == "cuda" and "cuda" in record["libraries"]
    assert bool(report["cuda"]) == should_load, report["cuda_reason"]


@pytest.mark.parametrize("torch", TORCHES, ids=lambda torch: torch.name)
def test_the_wheel_under(torch, wheel, environment_with, scratch):
    assert_wheel_works(wheel, torch, environment_with(torch, scratch))


def test_the_wheel_under_a_second_python(wheel, environment_with, scratch, pytestconfig):
    python = pytestconfig.getoption("second_python") or find_second_python()
    torch = replace(OLDEST_TORCH, python=python)
    assert_wheel_works(wheel, torch, environment_with(torch, scratch))


def test_git_with_isolation(environment, sources):
    environment.variables |= ONE_LIBRARY
    environment.install(f"git+{sources.as_uri()}")
    assert_native(probe(environment))


def test_git_without_isolation(environment, sources):
    environment.hide("ninja")  # Only the environment's own is left, and that is not on the PATH.
    environment.install(SETUPTOOLS, "ninja")
    environment.variables |= ONE_LIBRARY
    log = environment.install("-v", "--no-build-isolation", f"git+{sources.as_uri()}")
    assert "could not find ninja" not in log
    assert_native(probe(environment))


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_the_guides(way, request, environment):
    environment.install(SETUPTOOLS, "ninja", *GUIDES_NEED)
    if way == "wheel":
        environment.install(request.getfixturevalue("wheel"))
    else:
        environment.variables |= ONE_LIBRARY
        url = request.getfixturevalue("sources").as_uri()
        environment.install("--no-build-isolation", f"git+{url}")
    assert_native(probe(environment))
    assert len(guides.PAGES) == 4
    for page in guides.PAGES:
        assert guides.run(page, [environment.python], environment.variables)


def test_editable(environment, sources):
    environment.install(SETUPTOOLS, "ninja")
    environment.variables |= ONE_LIBRARY
    environment.install("--no-build-isolation", "--editable", sources)
    assert_native(probe(environment, home=sources))


def test_no_ninja(environment, sources):
    environment.hide("ninja")
    environment.install(SETUPTOOLS)
    environment.variables |= ONE_LIBRARY
    assert "could not find ninja" in environment.install("-v", "--no-build-isolation", sources)
    assert_native(probe(environment))


def test_no_compiler(environment, sources):
    environment.hide(COMPILERS)
    environment.install(SETUPTOOLS, "ninja")
    environment.install("--no-build-isolation", sources)
    assert_plain(probe(environment), "no C++ compiler was found")
    assert "cpu: None" in environment.run("-m", "torchops")
    environment.install("--no-build-isolation", "--editable", sources)
    assert_plain(probe(environment, home=sources), "no C++ compiler was found")


def test_a_compile_error_fails_and_names_a_way_out(environment, sources):
    environment.install(SETUPTOOLS, "ninja")
    with (sources / "csrc" / "bindings" / "tensors.h").open("a") as header:
        header.write("#error a planted mistake\n")
    log = environment.install("--no-build-isolation", sources, fails=True)
    assert "a planted mistake" in log
    assert not list(environment.site_packages.glob("torchops*"))
    assert "TORCHOPS_CPU=none TORCHOPS_CUDA=0" in log
    environment.variables |= {"TORCHOPS_CPU": "none", "TORCHOPS_CUDA": "0"}
    environment.install("--no-build-isolation", sources)
    assert_plain(probe(environment), "TORCHOPS_CPU=none")


def test_the_workflow(sources):
    assert run([need("actionlint", "conda-forge's actionlint")], sources) == ""
