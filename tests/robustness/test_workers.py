"""DataLoader workers, started after the parent has run every kernel on several threads."""

import multiprocessing

import pytest
import torch
from torch.utils.data import DataLoader, Dataset

from tests.robustness.workloads import Workloads, assert_same


class Results(Dataset):
    """Workers inherit the workloads, Lattice included, or are sent a pickle of them."""

    def __init__(self, backward):
        self.workloads = Workloads(backward=backward)

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return self.workloads.run_all()


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
@pytest.mark.parametrize(
    "method", ["fork", "spawn", pytest.param("forkserver", marks=pytest.mark.slow)]
)
def test_workers_give_the_parents_results(method):
    if method not in multiprocessing.get_all_start_methods():
        pytest.skip(f"this platform cannot {method}")
    # Where there is an accelerator, autograd has threads, and torch refuses backward after a fork.
    dataset = Results(backward=method != "fork" or not torch.accelerator.is_available())
    expected = dataset[0]
    options = {"num_workers": 2, "multiprocessing_context": method, "timeout": 120}
    first, second = DataLoader(dataset, batch_size=None, **options)
    for results in (first, second, dataset[0]):
        assert_same(results, expected)
