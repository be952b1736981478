"""Bad input raises, and leaves the device and other tensors as they were."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_same, randn
from torch import nn

WRONG_CALLS = {
    "broadcast": lambda x: x + x.t(),
    "broadcast_into": lambda x: x[0].add_(x),
    "product": lambda x: x @ x,
    "product_dtypes": lambda x: x @ x.t().double(),
    "cast_into": lambda x: x.long().add_(x),
    "bool_subtraction": lambda x: (x > 0) - (x > 0),
    "dimension": lambda x: x.sum(2),
    "repeated_dimension": lambda x: x.sum((0, 0)),
    "view": lambda x: x.view(5),
    "cat": lambda x: torch.cat([x, x.t()]),
    "empty_max": lambda x: x[:0].amax(0),
    "channels": lambda x: F.conv2d(x[None, None], x.new_ones(2, 2, 1, 1)),
    "large_kernel": lambda x: F.conv2d(x[None, None], x.new_ones(2, 1, 9, 9)),
    "pool": lambda x: F.max_pool2d(x[None], 9),
    "batch_norm": lambda x: F.batch_norm(x, x[0, :2], x[0, :2]),
    "layer_norm": lambda x: F.layer_norm(x, (3,)),
    "labels": lambda x: F.cross_entropy(x, x[0].long()),
    "float_index": lambda x: x.index_select(0, x[0]),
    "overflow": lambda x: x.byte().fill_(1000),
    "negative_size": lambda x: x.new_empty(-1),
    "fallback_shapes": lambda x: torch.nextafter(x, x.t()),
    "fallback_dtype": lambda x: x.long().erfinv_(),
    "fallback_option": lambda x: x.topk(9),
}


@pytest.mark.parametrize("call", WRONG_CALLS.values(), ids=WRONG_CALLS)
def test_a_wrong_call_raises_eagers_error_at_once(call):
    host = torch.randn(3, 4)
    x = host.to("singa") * 1
    errors = []
    for tensor in (host, x):
        with pytest.raises(Exception) as caught:
            call(tensor)
        errors.append(caught.type)
    assert errors[0] is errors[1]
    assert_same(x, host)


@pytest.mark.parametrize(
    "op", [torch.add, torch.nextafter, torch.dot, lambda a, b: torch.cat([a, b]), torch.Tensor.mul_]
)
def test_mixed_devices(op):
    for operands in [(randn(3), torch.ones(3)), (torch.ones(3), randn(3))]:
        with pytest.raises(RuntimeError, match="same device"):
            op(*operands)


@pytest.mark.parametrize(
    "call",
    [
        lambda: torch.ones(1, device="singa:7"),
        lambda: torch.ones(1).to("singa:7"),
        lambda: randn(1).to("singa:7"),
        lambda: torch.singa.set_device(7),
        lambda: torch.Generator("singa:7"),
    ],
)
def test_a_device_that_is_not_there(call):
    with pytest.raises(RuntimeError, match="invalid device ordinal 7"):
        call()


def test_batch_sizes_on_the_device():
    packed = nn.utils.rnn.pack_sequence([randn(2, 3), randn(1, 3)])
    lstm = nn.LSTM(3, 4).to("singa")
    state = [torch.zeros(1, 2, 4, device="singa")] * 2
    with pytest.raises(RuntimeError, match="batch_sizes should always be on CPU"):
        torch.lstm(packed.data, packed.batch_sizes.to("singa"), state, lstm._flat_weights, True, 1, 0.0, False, False)


LOOKUPS = {
    "index_select": lambda x, i: x.index_select(0, i),
    "index": lambda x, i: x[i],
    "gather": lambda x, i: x.gather(0, i[:, None]),
    "index_add": lambda x, i: x.index_add(0, i, x[:2]),
    "scatter_add": lambda x, i: x.scatter_add(0, i[:, None], x),
    "nll_loss": lambda x, i: F.cross_entropy(x[:2], i),
    "take": lambda x, i: x[0].take(i),
}


@pytest.mark.parametrize("bad", [4, -5, 2**40])
@pytest.mark.parametrize("name", LOOKUPS)
def test_an_index_out_of_range_names_the_op_and_spoils_only_its_result(name, bad):
    x = randn(4, 4)
    before = x + 1
    result = LOOKUPS[name](x, torch.tensor([1, bad], device="singa")) * 2
    after = x + 2
    for _ in range(2):
        with pytest.raises((IndexError, RuntimeError), match=f"aten::{name}"):
            result.cpu()
    assert_same(before + 1, after)
    assert result.zero_().sum().item() == 0


def test_each_of_several_indices_is_checked_against_its_own_dimension():
    x, rows, columns = randn(3, 4), torch.tensor([0], device="singa"), torch.tensor([4], device="singa")
    with pytest.raises(IndexError, match="aten::index"):
        x[rows, columns].cpu()


def test_a_failed_write_in_place_changes_nothing():
    x = torch.ones(4, device="singa") * 2
    x.index_add_(0, torch.tensor([0, 9], device="singa"), torch.ones(2, device="singa"))
    with pytest.raises(IndexError, match="index_add_"):
        torch.singa.synchronize()
    assert x.tolist() == [2] * 4


@pytest.mark.parametrize("bad_step", [0, 2])
@pytest.mark.parametrize("options", [{"momentum": 0.9}, {"momentum": 0.9, "foreach": True}])
def test_one_bad_label_costs_one_step(bad_step, options):
    def program(device):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(5, 7), nn.ReLU(), nn.Linear(7, 3)).to(device)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, **options)
        failed = []
        for step in range(5):
            x, y = randn(2, 5, device=device), torch.tensor([0, 3 if step == bad_step else 1]).to(device)
            optimizer.zero_grad()
            try:
                loss = F.cross_entropy(model(x), y)
                loss.backward()
                optimizer.step()
                loss.item()
            except IndexError:
                failed.append(step)
        return failed, list(model.parameters())

    assert_same(program("singa"), program("cpu"))


def test_an_error_reaches_only_the_deferred_tensors_that_depend_on_it():
    x = randn(2048, 1024)
    good, bad = x * 2, x[torch.tensor([9999] * 2048, device="singa")] * 2
    with pytest.raises(IndexError, match="aten::index"):
        (good + bad).sum().item()
    assert_same(good, x.cpu() * 2)
    with pytest.raises(IndexError, match="aten::index"):
        bad.cpu()


def test_an_impossible_allocation_raises_at_once():
    kept = torch.ones(3, device="singa")
    for call in (lambda: torch.empty(2**50, device="singa"), lambda: kept.resize_(2**50)):
        with pytest.raises(torch.OutOfMemoryError, match="singa out of memory"):
            call()
    assert kept.tolist() == [1] * 3


def test_running_out_of_memory_at_a_flush():
    kept = torch.ones(3, device="singa")
    limit = torch.singa.memory_allocated() + 2**25
    torch.singa.set_per_process_memory_fraction(limit / torch.singa.mem_get_info()[1])
    try:
        tensors = [torch.rand(2**22, device="singa") for _ in range(4)]
        with pytest.raises(torch.OutOfMemoryError, match="singa out of memory"):
            torch.singa.synchronize()
        del tensors
        assert (torch.ones(2**22, device="singa").sum() + kept).tolist() == [2**22 + 1] * 3
    finally:
        torch.singa.set_per_process_memory_fraction(1.0)


def test_a_probability_out_of_range_raises_and_spares_the_weights():
    weight = torch.full((4,), 0.5, device="singa", requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0.1)
    loss = nn.functional.binary_cross_entropy(weight * 3, torch.ones(4, device="singa"))
    loss.backward()
    optimizer.step()
    with pytest.raises(RuntimeError, match="all elements of input should be between 0 and 1"):
        loss.item()
    assert weight.tolist() == [0.5] * 4


@pytest.mark.parametrize(
    "segments", [{"lengths": [2, 2]}, {"lengths": [6, -1]}, {"offsets": [0, 6]}, {"offsets": [3, 1]}], ids=str
)
def test_segments_that_do_not_fit_the_data(segments):
    options = {key: torch.tensor(value, device="singa") for key, value in segments.items()}
    with pytest.raises(RuntimeError, match="negative length, or the segments do not fit"):
        torch.segment_reduce(torch.ones(5, 3, device="singa"), "sum", **options).cpu()
