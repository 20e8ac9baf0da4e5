"""Real processes, joined over gloo on loopback, that run functions for the tests."""

import contextlib
import datetime
import multiprocessing
import os
import pickle
import sys

import torch
import torch.distributed as dist

SECONDS_UNTIL_HUNG = 180


class Ranks:
    def __init__(self, size, folder):
        context = multiprocessing.get_context("spawn")
        self.size = size
        self.pipes, self.processes = [], []
        for rank in range(size):
            ours, theirs = context.Pipe()
            arguments = (rank, size, str(folder / "store"), theirs)
            self.processes.append(context.Process(target=_serve, args=arguments, daemon=True))
            self.processes[-1].start()
            theirs.close()
            self.pipes.append(ours)

    def attempt(self, function, *arguments):
        """What `function(rank, *arguments)` returned or raised on each rank."""
        for pipe in self.pipes:
            pipe.send_bytes(pickle.dumps((function, arguments)))
        for rank, pipe in enumerate(self.pipes):
            assert pipe.poll(SECONDS_UNTIL_HUNG), f"rank {rank} hangs"
        return [pickle.loads(pipe.recv_bytes()) for pipe in self.pipes]

    def run(self, function, *arguments):
        results = self.attempt(function, *arguments)
        for result in results:
            if isinstance(result, Exception):
                raise result
        return results

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()


def _serve(rank, size, store, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=2 * SECONDS_UNTIL_HUNG)
    dist.init_process_group("gloo", f"file://{store}", timeout, size, rank)
    while True:
        function, arguments = pickle.loads(pipe.recv_bytes())
        try:
            result = function(rank, *arguments)
        except Exception as error:
            result = error
        pipe.send_bytes(pickle.dumps(result))


@contextlib.contextmanager
def only_rank(device):
    """Makes this process a group of its own, which on CUDA is NCCL's."""
    backend = "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield dist.group.WORLD
    finally:
        dist.destroy_process_group()
