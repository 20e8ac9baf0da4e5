"""What `save_caffemodel` does to the file that is already there."""

import os
import stat
import sys

import pytest

from tests.caffe.golden import dense, inputs, layer
from torchops.caffe import CaffeNet

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX files")

TEXT = inputs(x=(1, 3)) + layer("InnerProduct", "x", "fc", dense(2))


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_the_older_file_passes_on_its_mode_and_owner(mode, tmp_path):
    path, link, net = tmp_path / "weights", tmp_path / "latest", CaffeNet(TEXT)
    path.touch()
    path.chmod(mode)
    os.utime(path, (0, 0))
    if os.geteuid() == 0:
        os.chown(path, 1234, 5678)
    link.symlink_to(path)
    before = path.stat()
    net.save_caffemodel(link)
    after = path.stat()
    assert (after.st_mode, after.st_uid, after.st_gid) == (
        before.st_mode,
        before.st_uid,
        before.st_gid,
    )
    assert after.st_mtime > 0
    assert CaffeNet(TEXT, path).params["fc"][0].equal(net.params["fc"][0])


def test_a_new_file_has_the_usual_mode(tmp_path):
    (tmp_path / "plain").touch()
    CaffeNet(TEXT).save_caffemodel(tmp_path / "weights")
    assert (tmp_path / "weights").stat().st_mode == (tmp_path / "plain").stat().st_mode


@pytest.mark.parametrize(
    ("name", "error", "cause"),
    [
        ("read-only", PermissionError, "file is read-only"),
        ("pipe", OSError, "Not a regular file"),
        ("folder", IsADirectoryError, "directory"),
        ("missing/weights", FileNotFoundError, "No such"),
        ("missing/", FileNotFoundError, "No such"),
        ("read-only/weights", NotADirectoryError, "directory"),
    ],
)
def test_a_refusal_names_the_path_and_changes_nothing(name, error, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "read-only").write_text("older")
    os.chmod("read-only", 0o444)
    os.mkfifo("pipe")
    os.mkdir("folder")
    with pytest.raises(error, match=f"{cause}.*: '{name}'$"):
        CaffeNet(TEXT).save_caffemodel(name)
    assert sorted(os.listdir()) == ["folder", "pipe", "read-only"]
    assert (tmp_path / "read-only").read_text() == "older"
    assert stat.S_ISFIFO(os.stat("pipe").st_mode)
