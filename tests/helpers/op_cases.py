"""One list of calls for the ops that have a kernel of ours. test_ops.py checks values and gradients.

A case is a function and the sizes of its floating-point arguments. `depth` is the length of its
longest sum, which is all that widens the tolerance. `gradient_depth` is that of its gradients, where it is less.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F


@dataclass
class Case:
    name: str
    function: Callable
    sizes: list
    depth: int = 1
    gradient_depth: int | None = None


def positive(x):
    return x * x + 0.5


def index(x, limit, *sizes):
    """The same pseudo-random indices on every device."""
    return torch.randint(limit, sizes, generator=torch.Generator().manual_seed(1)).to(x.device)


UNARY = {
    **{
        name: getattr(torch, name)
        for name in ["neg", "abs", "sign", "floor", "ceil", "round", "trunc", "exp", "expm1", "sin", "cos", "erf"]
    },
    **{
        name: getattr(F, name)
        for name in ["tanh", "sigmoid", "relu", "relu6", "leaky_relu", "hardsigmoid", "hardswish", "silu", "gelu"]
    },
    **{name: getattr(F, name) for name in ["hardshrink", "softshrink", "elu", "selu", "mish", "logsigmoid"]},
    "celu_in_place": lambda x: F.celu(x * 2, 0.7, inplace=True),
    "softplus": lambda x: F.softplus(x, beta=3, threshold=5),
    **{name: lambda x, name=name: getattr(torch, name)(positive(x)) for name in ["sqrt", "rsqrt", "log", "log1p"]},
    **{f"pow_{p}": lambda x, p=p: positive(x) ** p for p in (1, 2, 3, -1, 0.5)},
    "pow_others": lambda x: [positive(x.detach()) ** p for p in (0, -2, -0.5)],
    "reciprocal": lambda x: positive(x).reciprocal(),
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "threshold": lambda x: F.threshold(x, 0.25, -2.0),
    "clamp": lambda x: x.clamp(-0.5, 0.25) + x.clamp(min=0.125) + x.clamp(max=-0.125),
    "scalars": lambda x: (2 - x) * 3 / 7 + 1,
    "scalar_overloads": lambda x: [getattr(torch.ops.aten, op).Scalar(x, 3) for op in ("add", "sub", "mul", "div")],
    "remainder": lambda x: [(x * 8).long() % 7, (x * 8).int() % 4],
    "isin": lambda x: [torch.isin((x * 4).long(), index(x, 5, 3), invert=invert) for invert in (False, True)],
    "masked_fill": lambda x: x.masked_fill(x > 0.5, -3.0),
    "angles": lambda x: [x.atan(), (x.tanh() * 0.9).tan(), (x.tanh() * 0.9).asin(), (x.tanh() * 0.9).acos()],
    "sinc": lambda x: [positive(x).sinc(), x.detach().sinc()],  # PyTorch's formula for the gradient cancels near zero
    "hyperbolic": lambda x: [x.sinh(), x.cosh(), x.asinh(), (positive(x) + 1).acosh(), (x.tanh() * 0.9).atanh()],
    "other_bases": lambda x: [x.exp2(), positive(x).log2(), positive(x).log10(), 1.7**x, positive(x) ** 0.3],
    "kinds_of_number": lambda x: [x.isposinf(), x.isneginf(), x.signbit(), x.nan_to_num(0.5, 7, -3), x.frac()],
    "logit": lambda x: [(x.sigmoid() * 0.8 + 0.1).logit(), x.logit(eps=0.125), torch.special.entr(positive(x))],
    "in_place": lambda x: x.clone().mul_(2).add_(x).relu_(),
}

BINARY = {
    "add": lambda a, b: torch.add(a, b, alpha=0.3) + b,
    "sub": lambda a, b: torch.sub(a, b, alpha=0.3) - b,
    "mul": torch.mul,
    "div": lambda a, b: a / positive(b),
    "addcmul": lambda a, b: torch.addcmul(a, a, b, value=0.3),
    "addcdiv": lambda a, b: torch.addcdiv(a, a, positive(b), value=0.3),
    "lerp": lambda a, b: torch.lerp(a, b, 0.2) + torch.lerp(a, b, b.sigmoid()),
    "xlogy": lambda a, b: torch.xlogy(a.relu(), positive(b)),
    "extremes": lambda a, b: torch.maximum(a, b) - 2 * torch.minimum(a, b),
    "where": lambda a, b: torch.where(a > b, a, b * 2),
    "compare": lambda a, b: [a < b, a <= b, a > b, a >= b, a == b, a != b, a.isnan()],
    "logic": lambda a, b: [(a > 0) & (b > 0), (a > 0) | (b > 0), (a > 0) ^ (b > 0), ~(a > 0)],
    "pow": lambda a, b: positive(a) ** b.tanh(),
    "legs": lambda a, b: [torch.atan2(a, positive(b)), torch.hypot(a, b), torch.copysign(a, b)],
    "log_sums": lambda a, b: [torch.logaddexp(a, b), torch.logaddexp2(a, b), torch.special.xlog1py(a, positive(b))],
    "number_extremes": lambda a, b: [torch.fmax(a, b), torch.fmin(a, b), torch.heaviside(a.detach(), b.detach())],
    "bits": lambda a, b: [a.long() & b.long(), a.int() | 5, ~a.long() ^ b.long(), (a > 0) & b.long()],
}

REDUCTIONS = {
    **{name: getattr(torch, name) for name in ["sum", "mean", "amax", "amin", "var", "std", "logsumexp"]},
    "norm": lambda x, dim: torch.linalg.vector_norm(x, dim=dim),
    "other_norms": lambda x, dim: [torch.linalg.vector_norm(x.detach() / 4, p, dim) for p in (0, 3, -math.inf)],
    "nansum": torch.nansum,
    "any": lambda x, dim: [(x > 2).any(dim), (x > -2).all(dim)],
}


def attend(q, k, v, **options):
    q, k, v = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, enable_gqa=True, **options)


ATTENTION = {
    "plain": attend,
    "causal": lambda *operands: attend(*operands, is_causal=True, scale=0.1),
    "masked": lambda q, k, v: attend(q, k, v, attn_mask=index(q, 3, 2, 1, q.shape[2], k.shape[2]) > 0),
    "biased": lambda q, k, v: attend(q, k, v, attn_mask=k.detach()[:, :1, None, :, 0].contiguous()),
}

LOSSES = {
    "mse": F.mse_loss,
    "l1": F.l1_loss,
    "huber": partial(F.huber_loss, delta=0.7),
    "smooth_l1": partial(F.smooth_l1_loss, beta=0.7),
    "kl_div": lambda a, b, reduction: F.kl_div(a, b.sigmoid(), reduction=reduction.replace("mean", "batchmean")),
    "bce": lambda a, b, **options: F.binary_cross_entropy(a.sigmoid(), b.sigmoid(), positive(b[0].detach()), **options),
    "bce_with_logits": lambda a, b, **options: F.binary_cross_entropy_with_logits(a, b.sigmoid(), **options),
    "smoothed": lambda a, b, **options: F.cross_entropy(a + b, index(a, 9, 7), label_smoothing=0.1, **options),
}

# The scales' reciprocals are binary fractions, which float32 and float64 read alike.
RESIZES = [{"scale_factor": 2}, {"scale_factor": 0.5}, {"scale_factor": 4 / 3, "recompute_scale_factor": False}]


def subscripts(x):
    rows, columns, deep = index(x, 9, 5, 1) - 4, index(x, 5, 11), index(x, 7, 11).int()
    return [x[rows, columns], x[:, columns, deep], x[rows, columns, deep], x.transpose(0, 1)[columns, rows]]


def segments(x, kind):
    bounds = torch.tensor([len(x) * part // 37 for part in (2, 3, 3, 20, 37)], device=x.device)
    by_lengths = torch.segment_reduce(x, kind, lengths=bounds.diff(prepend=bounds[:1] * 0), initial=0.25)
    return [by_lengths, torch.segment_reduce(x, kind, offsets=bounds[:-1].int())]


# (input, weight, options)
CONVOLUTIONS = [
    ((2, 3, 13, 11), (7, 3, 3, 3), {}),
    ((2, 3, 17, 19), (70, 3, 7, 7), {"stride": 2, "padding": 3}),
    ((3, 37, 9, 8), (67, 37, 3, 3), {"padding": 1}),
    ((2, 64, 12, 13), (64, 64, 3, 3), {"padding": 1}),
    ((2, 200, 7, 7), (130, 200, 3, 3), {"padding": 1, "stride": 2}),
    ((2, 70, 7, 9), (33, 70, 1, 1), {}),
    ((2, 70, 7, 9), (33, 70, 1, 1), {"stride": 2}),
    ((1, 1, 12, 12), (5, 1, 5, 5), {}),
    ((2, 6, 11, 14), (10, 3, 2, 3), {"groups": 2, "dilation": (2, 1), "stride": (1, 3), "padding": (3, 0)}),
    ((2, 35, 13, 15), (35, 1, 3, 3), {"groups": 35, "padding": 1}),
    ((2, 35, 13, 15), (35, 1, 3, 3), {"groups": 35, "padding": 1, "stride": 2}),
    ((2, 18, 9, 21), (18, 1, 5, 5), {"groups": 18, "padding": 2, "dilation": 2}),
    ((2, 4, 6, 6), (8, 1, 3, 3), {"groups": 4}),
    ((3, 37, 13, 15), (41, 37, 3, 3), {"padding": 1}),
    ((5, 200, 21, 22), (33, 200, 3, 3), {"padding": (0, 2)}),
    ((2, 5, 2, 2), (3, 5, 3, 3), {"padding": 4}),
]

# (rows, depth, columns)
PRODUCTS = [
    (1, 1, 1),
    (1, 300, 77),
    (3, 77, 300),
    (77, 300, 1),
    (7, 5, 3),
    (67, 129, 131),
    (130, 1700, 70),
    (5, 9000, 9),
    (19, 300, 2101),
]


def _cases():
    for name, function in UNARY.items():
        yield Case(name, function, [(37, 67)])
    for name, function in BINARY.items():
        yield Case(name, function, [(5, 1, 67), (37, 67)], depth=37)
    for name, function in REDUCTIONS.items():
        for dim, depth in [(0, 19), (2, 67), ((0, 2), 19 * 67), ((0, 1, 2), 19 * 35 * 67)]:
            yield Case(f"{name}_{dim}", partial(function, dim=dim), [(19, 35, 67)], depth, gradient_depth=1)
    for dim in range(3):
        yield Case(f"positions_{dim}", lambda x, d=dim: [x.argmax(d), x.argmin(d), x.max(d).indices], [(9, 35, 67)])
        yield Case(f"softmax_{dim}", lambda x, d=dim: [x.softmax(d), x.log_softmax(d)], [(9, 35, 67)], depth=67)
        yield Case(
            f"sort_{dim}",
            lambda x, d=dim: [x.topk(5, d), x.detach().round().sort(dim=d, stable=True)],
            [(9, 35, 67)],
        )
        yield Case(f"cumsum_{dim}", lambda x, d=dim: [x.detach().cumsum(d), (x > 0).cumsum(d)], [(9, 35, 67)], 67)
        yield Case(f"cat_{dim}", lambda a, b, d=dim: torch.cat([a, b, a], d), [(3, 5, 7)] * 2)
        yield Case(f"index_select_{dim}", lambda x, d=dim: x.index_select(d, index(x, 5, 23)), [(5, 6, 19)], 23)
        yield Case(f"gather_{dim}", lambda x, d=dim: x.gather(d, index(x, 5, 4, 4, 17)), [(5, 6, 19)], 17)
        yield Case(
            f"scatter_add_{dim}", lambda x, v, d=dim: x.scatter_add(d, index(x, 5, 5, 6, 9), v), [(5, 6, 9)] * 2, 9
        )
    yield Case("index_add", lambda x, v: x.index_add(0, index(x, 9, 700), v), [(9, 67), (700, 67)], 700)
    yield Case("subscript", lambda x: [x[index(x, 9, 5, 11) - 4], x[:, index(x, 9, 3)]], [(9, 33)], 55)
    yield Case("subscripts", subscripts, [(9, 5, 7)], 55)
    yield Case(
        "put_at_pairs",
        lambda x, v: x.index_put((index(x, 9, 20) - 4, index(x, 5, 20)), v, accumulate=True),
        [(9, 5, 7), (20, 7)],
        20,
    )
    yield Case("put", lambda x, v: x.index_put((index(x, 9, 20),), v, accumulate=True), [(9, 33), (20, 33)], 20)
    yield Case("put_masked", lambda x: x.index_put((x[:, 0] > 0,), x.new_ones(())), [(9, 33)])
    yield Case(
        "scatter",
        lambda x, v: x.scatter(1, index(x, 33, 9, 1), v).scatter(0, index(x, 9, 1, 5), 2.0),
        [(9, 33), (9, 1)],
    )
    for kind in ("sum", "mean", "amax", "amin"):
        for own in (True, False):
            reduce = lambda x, v, k=kind, o=own: x.scatter_reduce(0, index(x, 8, 40, 19), v, k, include_self=o)  # noqa: E731
            yield Case(f"scatter_{kind}_{own}", reduce, [(9, 19), (40, 19)], 40)
    yield Case("index_fill", lambda x: x.index_fill(1, index(x, 9, 4) - 4, 2.5), [(3, 9, 34)])
    yield Case("index_copy", lambda x, v: x.index_copy(1, index(x, 5, 1) + 2, v), [(3, 9, 34), (3, 1, 34)])
    yield Case("embedding", lambda w: F.embedding(index(w, 9, 5, 11), w, padding_idx=2), [(9, 33)], 55)
    yield Case("transpose", lambda x: x.permute(2, 0, 1).contiguous(), [(7, 45, 83)])

    for m, k, n in PRODUCTS:
        depth = max(m, k, n)
        yield Case(f"mm_{m}_{k}_{n}", torch.mm, [(m, k), (k, n)], depth)
        yield Case(f"linear_{m}_{k}_{n}", F.linear, [(m, k), (n, k), (n,)], depth)
    yield Case("bmm", torch.bmm, [(11, 13, 35), (11, 35, 19)], 35)
    yield Case("baddbmm", lambda c, a, b: c.baddbmm(a, b, beta=0.5, alpha=2), [(9,), (3, 7, 5), (3, 5, 9)], 21)
    yield Case("mv", torch.mv, [(35, 67), (67,)], 67)
    yield Case("dot", torch.dot, [(5000,), (5000,)], 5000)

    for number, (image, weight, options) in enumerate(CONVOLUTIONS):
        depth = max(math.prod(weight), math.prod(image)) // min(image[1], weight[0])
        convolve = lambda x, w, b, o=options: F.conv2d(x, w, b, **o)  # noqa: E731
        yield Case(f"conv2d_{number}", convolve, [image, weight, weight[:1]], depth)
    yield Case("conv1d", lambda x, w: F.conv1d(x, w, stride=2, padding=1), [(3, 5, 21), (7, 5, 4)], 63)
    yield Case(
        "conv_transpose2d",
        lambda x, w, b: F.conv_transpose2d(x, w, b, stride=2, padding=1, output_padding=1, groups=2),
        [(2, 6, 5, 7), (6, 5, 3, 3), (10,)],
        280,
    )

    for queries, keys, width in [(1, 300, 24), (2, 5, 3), (67, 67, 64), (401, 259, 20), (50, 131, 72)]:
        sizes = [(2, 4, queries, width), (2, 2, keys, width), (2, 2, keys, width)]
        for name, attend in ATTENTION.items():
            yield Case(f"attention_{name}_{queries}_{keys}", attend, sizes, max(queries, keys, width))

    image = [(2, 19, 11, 13)]
    yield Case("max_pool", lambda x: F.max_pool2d(x, 3, 2, 1, return_indices=True), image, 4)
    yield Case("max_pool_ceil", lambda x: F.max_pool2d(x, (2, 3), dilation=2, ceil_mode=True), image, 4)
    yield Case("pool_one_image", lambda x: [F.max_pool2d(x, 3, 2, 1), F.avg_pool2d(x, 5, 2)], [(1, 70, 47, 45)], 125)
    yield Case("avg_pool", lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False), image, 9)
    yield Case("avg_pool_padded", lambda x: F.avg_pool2d(x, 3, 1, 1), image, 9)
    yield Case("adaptive_pool", lambda x: [F.adaptive_avg_pool2d(x, size) for size in [(3, 5), 1]], image, 143)

    channels = [(19,), (19,)]
    yield Case("batch_norm", lambda x, w, b: F.batch_norm(x, None, None, w, b, True), image + channels, 286)
    yield Case(
        "batch_norm_eval",
        lambda x, w, b: F.batch_norm(x, b.detach() * 2, positive(w.detach()), w, b),
        image + channels,
        286,
    )
    for groups in (1, 4, 12):
        normalize = lambda x, w, b, g=groups: F.group_norm(x + 3, g, w, b)  # noqa: E731
        yield Case(f"group_norm_{groups}", normalize, [(3, 12, 7, 9), (12,), (12,)], 756)
    yield Case("upsample", lambda x: [F.interpolate(x, scale_factor=2), F.interpolate(x, (11, 52))], image, 4)
    for sizes, modes in [(image, ["nearest", "bilinear", "bicubic"]), ([(2, 1, 37)], ["nearest", "linear"])]:
        for mode in modes:
            resize = lambda x, m=mode: [F.interpolate(x, mode=m, **options) for options in RESIZES]  # noqa: E731
            yield Case(f"upsample_{mode}_{len(sizes[0])}", resize, sizes, 64)
    for mode in ("bilinear", "bicubic"):
        yield Case(f"{mode}_aligned", partial(F.interpolate, size=(21, 7), mode=mode, align_corners=True), image, 64)
    for mode in ("reflect", "replicate"):
        yield Case(f"pad_{mode}", lambda x, m=mode: [F.pad(y, (1, 12, 0, 3), m) for y in (x, x[0])], image, 52)
        yield Case(f"pad_{mode}_1d", lambda x, m=mode: [F.pad(y, (5, 2), m) for y in (x, x[0])], [(2, 3, 37)], 6)
    for kind in ("sum", "mean", "max", "min"):
        yield Case(f"segment_{kind}", partial(segments, kind=kind), [(37, 19)], 37)
    yield Case("prelu", F.prelu, [*image, (19,)], 286)
    yield Case("glu", lambda x: [F.glu(x, 0), F.glu(x, -1)], [(6, 5, 38)])
    yield Case("rms_norm", lambda x, w: F.rms_norm(x, (67,), w, 1e-6), [(5, 9, 67), (67,)], 67)
    yield Case("roll", lambda x: x.roll((2, -30), (1, 3)), image)
    yield Case("pad", lambda x: F.pad(x, (1, 2, -1, 3), value=0.5), image)
    yield Case("triangles", lambda x: [x.tril(), x.triu(2), (x > 0).tril(-3), x.long().triu()], image)
    yield Case("layer_norm", lambda x, w, b: F.layer_norm(x, (67,), w, b), [(5, 9, 67), (67,), (67,)], 67)
    for reduction in ("none", "mean", "sum"):
        yield Case(
            f"cross_entropy_{reduction}",
            lambda x, r=reduction: F.cross_entropy(x, index(x, 67, 35), reduction=r, ignore_index=5),
            [(35, 67)],
            67,
        )
        for name, loss in LOSSES.items():
            yield Case(f"{name}_{reduction}", partial(loss, reduction=reduction), [(7, 9)] * 2, 63)
    yield Case(
        "cross_entropy_weighted_2d",
        lambda x: F.cross_entropy(x, index(x, 19, 2, 11, 13), positive(x[0, :, 0, 0].detach())),
        image,
        286,
    )


def bags(weight, **options):
    offsets = torch.tensor([0, 3, 3, 4, 20], device=weight.device)
    scales = weight[0].repeat(2)[:23] if options["mode"] == "sum" else None
    return F.embedding_bag(index(weight, 9, 23), weight, offsets, per_sample_weights=scales, **options)


def masks(x):
    mask = index(x, 3, 9, 5) > 0
    picked = [x[mask], x[:, mask[0]], x.masked_select(mask[..., None]), x.masked_scatter(mask[..., None], x * 2)]
    return [*picked, x.index_put((mask,), x[0, 0]), mask.nonzero(), x[index(x, 9, 4), :, index(x, 7, 4).cpu()]]


def counts(x):
    numbers = index(x, 11, *x.shape).flatten()
    distinct = [numbers.unique(return_inverse=True, return_counts=True), numbers.unique_consecutive(return_counts=True)]
    return [distinct, numbers.bincount(x.detach().flatten()), x.flatten().repeat_interleave(numbers % 3)]


def searches(x):
    rows = x.detach().sort().values
    return [
        torch.searchsorted(rows, x[:, :5].detach().contiguous(), right=True),
        torch.bucketize(x.detach().contiguous(), rows[0].contiguous(), out_int32=True),
        torch.isin(x, x[:3].detach()),
    ]


def sample_grid(x, grid, **options):
    """The points keep clear of the pixels' edges and centres, where the gradient jumps."""
    grid = index(x, 13, *grid.shape).to(x.dtype) * 0.25 - 1.531 + grid.tanh() / 1000
    return F.grid_sample(x, grid, **options)


# (input, weight, options)
VOLUME_CONVOLUTIONS = [
    ((2, 3, 5, 6, 7), (5, 3, 3, 3, 3), {"padding": 1}),
    ((2, 6, 9, 4, 5), (4, 3, 3, 2, 1), {"groups": 2, "stride": (2, 1, 2), "dilation": (2, 1, 1), "padding": (3, 0, 1)}),
    ((2, 6, 5, 4, 5), (4, 3, 3, 1, 2), {"groups": 2, "dilation": (2, 1, 1), "padding": (3, 0, 1)}),
    ((2, 5, 7, 4, 5), (5, 1, 3, 3, 3), {"groups": 5, "stride": (3, 1, 2), "padding": 1}),
]


def _composed_cases():
    """The ops that are several of the primitives, and have no kernel of their own."""
    for number, (volume, weight, options) in enumerate(VOLUME_CONVOLUTIONS):
        convolve = lambda x, w, b, o=options: F.conv3d(x, w, b, **o)  # noqa: E731
        yield Case(f"conv3d_{number}", convolve, [volume, weight, weight[:1]], 99)
    upward = partial(F.conv_transpose3d, stride=(3, 2, 2), output_padding=1, groups=2)
    yield Case("conv_transpose3d", upward, [(2, 4, 3, 4, 5), (4, 3, 2, 2, 3), (6,)], 99)
    volume, image = [(2, 3, 5, 6, 7)], [(2, 3, 6, 7)]
    yield Case("max_pool3d", lambda x: F.max_pool3d(x, (3, 2, 3), 2, 1, ceil_mode=True, return_indices=True), volume, 8)
    yield Case("avg_pool3d", lambda x: [F.avg_pool3d(x, 3, 2, 1), F.adaptive_avg_pool3d(x, (2, 4, 3))], volume, 27)
    for mode in ("nearest", "trilinear"):
        yield Case(f"upsample_{mode}_5", partial(F.interpolate, scale_factor=(2, 0.5, 4), mode=mode), volume, 64)
    yield Case(
        "pad_3d", lambda x: [F.pad(x, (1, 2, 0, 3, 2, 1), mode) for mode in ("reflect", "replicate")], volume, 27
    )
    for mode, padding, aligned in [("bilinear", "zeros", False), ("bicubic", "reflection", True)]:
        sample = partial(sample_grid, mode=mode, padding_mode=padding, align_corners=aligned)
        yield Case(f"grid_sample_{mode}", sample, [*image, (2, 4, 5, 2)], 99)
    sample = partial(sample_grid, padding_mode="border", align_corners=False)
    yield Case("grid_sample_3d", sample, [*volume, (2, 3, 4, 5, 3)], 99)
    window = {"kernel_size": (3, 2), "dilation": (1, 2), "padding": 1, "stride": (2, 1)}
    yield Case("im2col", lambda x: F.fold(F.unfold(x, **window), x.shape[2:], **window), image, 6)
    yield Case("windows", lambda x: x.unfold(2, 3, 2) * 2, image, 2)
    yield Case("flip", lambda x: [x.flip(1), x.flip(0, 3)], image)
    yield Case("prod", lambda x: [x.detach().prod(3), x.detach()[0, 0].prod(), x.detach().long().prod(1)], image, 7)
    yield Case("running_extremes", lambda x: [x.cummax(2), x.cummin(-1), x.detach().aminmax(dim=1)], image, 7)
    for mode, padding_idx in [("sum", None), ("mean", 2), ("max", 2)]:
        yield Case(f"embedding_bag_{mode}", partial(bags, mode=mode, padding_idx=padding_idx), [(9, 19)], 23)
    # The CPU's kernel divides by zero on an empty weight, and dies.
    yield Case(
        "weight_norm", lambda v, g: torch._weight_norm(v, g, 0) if v.numel() else v * g, [(5, 3, 7), (5, 1, 1)], 21
    )
    yield Case("masks", masks, [(9, 5, 7)], 9)
    yield Case("counts", counts, [(9, 5)], 9)
    yield Case("searches", searches, [(9, 33)])
    yield Case(
        "ranges",
        lambda x: [
            torch.eye(3, 4, device=x.device),
            torch.linspace(-1, 2, 9, device=x.device),
            torch.arange(0.5, 3, 0.25, device=x.device),
        ],
        [(1,)],
    )
    for upper in (False, True):
        solve = lambda b, a, u=upper: torch.linalg.solve_triangular(a.tanh() / 4 + 1, b, upper=u, left=u)  # noqa: E731
        yield Case(f"solve_triangular_{upper}", solve, [(2, 5, 5)] * 2, 99)


CASES = [*_cases(), *_composed_cases()]

# A kernel wakes one thread for this many elements; see kGrain in csrc/cpu/parallel.h.
ELEMENTS_PER_THREAD, MOST_THREADS = 16384, 64


def _large_cases():
    """For each kernel, and each way in which it shares its work, a call that gives every thread a part."""
    block, images = (67, 131, 251), (3, 37, 97, 101)
    yield Case("map", lambda a, b: (a * b).tanh() + a, [block, (131, 1)], 67 * 251)
    yield Case("transpose", lambda x: x.permute(2, 0, 1).contiguous(), [block])
    for dim, depth in [(0, 67), (2, 251), ((0, 2), 67 * 251), ((0, 1, 2), math.prod(block))]:
        reduce = lambda x, d=dim: [x.sum(d), x.detach().amax(d), x.detach().var(d)]  # noqa: E731
        yield Case(f"reductions_{dim}", reduce, [block], depth, gradient_depth=1)
    rows = (4201, 251)
    for dim in range(2):
        yield Case(f"softmax_{dim}", partial(torch.softmax, dim=dim), [rows], rows[dim])
        yield Case(f"positions_{dim}", lambda x, d=dim: [x.argmax(d), x.topk(3, d).values.detach()], [rows])
        yield Case(f"cumsum_{dim}", lambda x, d=dim: (x > 0).cumsum(d), [rows])
    yield Case("layer_norm", lambda x, w, b: F.layer_norm(x, (251,), w, b), [rows, (251,), (251,)], 4201)
    yield Case("index_add", lambda x, v: x.index_add(0, index(x, 701, 4201), v), [(701, 251), rows], 20)
    yield Case("gather", lambda x: x.gather(1, index(x, 251, *rows)), [rows], 10)
    yield Case("segments", partial(segments, kind="sum"), [rows], 4201)
    for m, k, n in [(263, 257, 269), (9, 120_011, 17), (3, 1031, 1033), (17, 1031, 1033)]:
        yield Case(f"mm_{m}_{k}_{n}", torch.mm, [(m, k), (k, n)], max(m, k, n))
    yield Case("linear", lambda x, w, b: F.linear(x, w, b).tanh(), [(4201, 17), (251, 17), (251,)], 4201)
    yield Case("bmm", torch.bmm, [(263, 41, 43), (263, 43, 47)], 47)
    for name, weight, options in [
        ("direct", (5, 37, 3, 2), {"stride": 2}),
        ("winograd", (33, 37, 3, 3), {"padding": 1}),
        ("depthwise", (37, 1, 3, 3), {"padding": 1, "groups": 37}),
    ]:
        yield Case(f"conv2d_{name}", partial(F.conv2d, **options), [images, weight], 3 * 97 * 101)
    yield Case("pools", lambda x: [F.max_pool2d(x, 3, 2, 1), F.avg_pool2d(x, 3, 2)], [images], 9)
    yield Case("upsample", partial(F.interpolate, scale_factor=0.5, mode="bilinear"), [images], 4)
    yield Case("batch_norm", lambda x: F.batch_norm(x, None, None, training=True), [images], 3 * 97 * 101)
    sizes = [(1, 2, 751, 24), (1, 1, 751, 24), (1, 1, 751, 24)]
    yield Case("attention", ATTENTION["causal"], sizes, 751)
    yield Case("lstm", lstm, [(2, 131, 5), (131, 67), (268, 5), (268, 67)], 262)


def lstm(x, state, input_weight, state_weight):
    weights = [input_weight / 8, state_weight / 8]
    return torch.lstm(x, (state[None], state[None]), weights, False, 1, 0.0, True, False, False)


LARGE_CASES = list(_large_cases())
