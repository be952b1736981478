import pytest
import random_programs
import torch


@pytest.mark.parametrize("first", range(0, 200, 50))
def test_every_schedule_and_pass_agrees(first):
    for seed in range(first, first + 50):
        random_programs.check(seed, random_programs.CONFIGS)


@pytest.mark.parametrize("first", [0, 100])
def test_changing_sizes(first):
    torch.singa.reset_stats()
    for seed in range(first, first + 100):
        random_programs.check_sizes(seed)
    assert torch.singa.stats()["plan_hits"] > torch.singa.stats()["plan_misses"] / 2


def test_large_tensors():
    for seed in range(60):
        random_programs.check(seed, [], random_programs.LARGE)


@pytest.mark.parametrize("seed", range(6))
def test_tensors_that_are_split_among_all_threads(seed):
    random_programs.check(seed, [], random_programs.HUGE, threads=64 if seed % 2 else 7)


def test_errors_spread_no_further_when_optimised():
    for seed in range(500):
        random_programs.check_errors(seed)
