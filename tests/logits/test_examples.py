import re
import socket

import pytest

from tests.processes import run_python

pytestmark = pytest.mark.slow


def sharded_curve(ranks):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", f"--master-port={port}"]
    output = run_python(*launcher, "examples/shard_classes.py", "--steps=30").stdout
    return [float(loss) for loss in re.findall(r"loss (\d+\.\d+)", output)]


def test_sharded_classes_train_as_on_one_rank():
    alone = sharded_curve(1)
    assert alone[-1] < 0.9 * alone[0]
    assert sharded_curve(3) == pytest.approx(alone, abs=2e-3)


def test_gpt2_has_the_same_curve_with_either_loss():
    pytest.importorskip("accelerate")
    sizes = ["--steps=3", "--batch=2", "--length=64"]
    lines = run_python("examples/finetune_gpt2.py", *sizes).stdout.splitlines()
    own, ours = (
        [float(word) for word in line.split()[-3:]]
        for line in lines
        if line.startswith(("its own", "torchops "))
    )
    assert max(own) < 6  # a model with random weights would be at 10.8
    assert ours == pytest.approx(own, abs=1e-3)
