"""A language model's logits, and a wide MLP's hidden values, are made a few rows at a time."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from support import assert_like_cpu, assert_same, randn, with_settings

LOSSES = {
    "mean": lambda logits, labels: F.cross_entropy(logits, labels, ignore_index=3),
    "sum": lambda logits, labels: F.cross_entropy(logits, labels, reduction="sum") / 7,
    "each": lambda logits, labels: (F.cross_entropy(logits, labels, reduction="none") * labels).sum(),
    "capped": lambda logits, labels: F.cross_entropy((logits / 3).tanh() * 3, labels),
    "with_z_loss": lambda logits, labels: F.cross_entropy(logits, labels) + logits.logsumexp(1).square().mean(),
}
# These are computed whole. In all but the first, each row's gradient depends on other rows.
INSEPARABLE = {
    "smoothed": lambda logits, labels: F.cross_entropy(logits, labels, label_smoothing=0.1),
    "perplexity": lambda logits, labels: F.cross_entropy(logits / 9, labels).exp(),
    "both_ways": lambda logits, labels: F.cross_entropy(logits, labels) + logits.log_softmax(0).mean(),
    "shifted": lambda logits, labels: F.cross_entropy(logits[1:] - logits[:-1], labels[1:]),
}


def step(loss_of, device, rows=23):
    torch.manual_seed(0)
    leaves = [randn(*sizes, device=device).requires_grad_() for sizes in [(rows, 8), (301, 8), (301,)]]
    labels = torch.randint(301, (rows,)).clamp(min=3).to(device)
    loss = loss_of(F.linear(*leaves), labels)
    loss.backward()
    return loss.detach(), [leaf.grad for leaf in leaves]


def has_whole(report, shape):
    kernels = (kernel for flush in report.flushes for kernel in flush["kernels"])
    return any(shape in kernel["shapes"] for kernel in kernels if kernel["name"].startswith("matmul"))


@pytest.mark.parametrize("name", LOSSES | INSEPARABLE)
def test_losses_and_their_gradients(name):
    loss_of = (LOSSES | INSEPARABLE)[name]
    with with_settings(any_size=True):
        report = torch.singa.explain(lambda: step(loss_of, "singa"), html=None)
        assert_same(report.result, step(loss_of, "cpu"))
        assert has_whole(report, [23, 301]) == (name in INSEPARABLE)
        for rows in (40, 9, 7, 5, 31):
            assert_same(step(loss_of, "singa", rows), step(loss_of, "cpu", rows))


def test_a_bad_label_leaves_no_partial_gradient():
    with with_settings(any_size=True):
        with pytest.raises(IndexError, match="out of bounds"):
            loss, gradients = step(lambda logits, labels: F.cross_entropy(logits, labels + 300), "singa")
            torch.singa.synchronize()
        for result in (loss, *gradients):
            with pytest.raises(IndexError):
                result.cpu()


@torch.no_grad()
def test_a_gated_mlp():
    def program(device):
        x, gate, up, down = (randn(*sizes, device=device) for sizes in [(2, 11, 8), (99, 8), (99, 8), (8, 99)])
        return x + F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)

    with with_settings(any_size=True):
        assert_like_cpu(program, atol=1e-4)
        assert not has_whole(torch.singa.explain(lambda: program("singa"), html=None), [22, 99])


@pytest.mark.parametrize("autocasts", [False, True])
def test_transformers_own_loss_never_holds_its_logits(autocasts):
    config = transformers.GPT2Config(
        n_layer=1, n_embd=16, n_head=2, vocab_size=20000, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0
    )
    model, ids = transformers.GPT2LMHeadModel(config).to("singa"), torch.randint(20000, (8, 128)).to("singa")

    def gradients():
        torch.singa.reset_peak_memory_stats()
        model.zero_grad()
        with torch.autocast("singa", enabled=autocasts):
            loss = model(ids, labels=ids).loss
        loss.backward()
        found = [weight.grad.cpu() for weight in model.parameters()]
        return found, torch.singa.max_memory_allocated() - torch.singa.memory_allocated()

    with torch.singa.config(disable="split_rows"):
        expected, _ = gradients()
    found, peak = gradients()
    assert peak < ids.numel() * config.vocab_size * 4 / 2
    assert_same(found, expected, **{"rtol": 2**-6, "atol": 1e-4} if autocasts else {})
