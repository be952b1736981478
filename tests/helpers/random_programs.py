"""Seeded random programs, and their comparison across schedules and passes.

    python tests/helpers/random_programs.py 100000

Values are small whole numbers, so every sum is exact in any order and results must be equal.
"""

import contextlib
import random
import sys
from typing import NamedTuple

import torch
import torch.nn.functional as F
from support import thread_count, with_settings

from torch_singa._extension import native


class Scale(NamedTuple):
    sizes: list
    most_elements: int
    largest: int  # a product of two such values, summed over any tensor, is still exact
    least_elements: int = 1  # of a new tensor


SMALL = Scale([1, 2, 2, 3, 4, 4, 6], 400, 200)
LARGE = Scale([1, 3, 8, 17, 33, 40, 70, 600], 150_000, 9)  # many tiles and blocks
# Enough to give each of 64 threads a part; see kGrain in csrc/cpu/parallel.h.
HUGE = Scale([3, 8, 17, 33, 70, 600, 2100], 1_800_000, 3, least_elements=64 * 16384)
# One program is run with each of these. Sizes part and meet, pass each other, and become one.
RESIZED = [
    Scale(sizes, 4000, 60)
    for sizes in (
        [1, 2, 2, 3, 4, 4, 6],
        [1, 2, 2, 5, 4, 4, 6],
        [1, 2, 2, 7, 4, 4, 6],
        [1, 2, 2, 4, 4, 4, 6],
        [1, 2, 2, 1, 4, 4, 6],
        [1, 2, 2, 3, 4, 4, 5],
        [1, 3, 2, 5, 7, 7, 6],
        [1, 2, 3, 6, 4, 5, 7],
    )
]
MOST_RESULT_ELEMENTS = 4_000_000  # a product or a gather may not multiply a large tensor's size without bound
SEEDS_PER_HUGE_PROGRAM = 500  # one takes about as long as a hundred small ones
PASSES = native.pass_names()
CONFIGS = [{"schedule": name} for name in ("serial", "bfs", "eager")] + [{"disable": name} for name in PASSES]


class Program:
    """Each `step_` method adds one op. All choices follow from the seed, and the scalars from another."""

    def __init__(self, seed, scalar_seed, device, clamps=None, bad_indices=False, scale=SMALL):
        self.choose, self.scalars = random.Random(seed), random.Random(scalar_seed)
        self.data = torch.Generator().manual_seed(seed)
        self.device, self.bad_indices, self.scale = device, bad_indices, scale
        self.clamp_bound = min(9, scale.largest)
        self.draws = self.choose.random() < 0.2
        # The steps whose results grew too large. The first run finds them, and the others repeat it.
        self.finds_clamps, self.clamps = clamps is None, clamps or set()
        self.pool, self.seen = [], []

    def run(self):
        torch.singa.manual_seed(1)
        steps = [getattr(self, name) for name in STEPS]
        self.pool = [self.new(self.shape()) for _ in range(2)]
        for number in range(self.choose.randint(4, 45)):
            self.target = None
            result = self.choose.choice(steps)()
            changed = self.target if result is None else result
            if self.finds_clamps and changed is not None and changed.abs().max() > self.scale.largest:
                self.clamps.add(number)
            if number in self.clamps and changed is not None:
                changed.clamp_(-self.clamp_bound, self.clamp_bound)
            if result is not None and result.numel() <= self.scale.most_elements:
                self.pool.append(result)
            del result, changed
            while len(self.pool) > 1 and self.choose.random() < 0.08 * len(self.pool):
                del self.pool[self.choose.randrange(len(self.pool) - 1)]
        self.target = None
        self.choose.shuffle(self.pool)
        while self.pool:
            self.read(self.pool.pop())
        return self.seen

    def read(self, tensor):
        # A flush raises once for any error in it. A second try raises only if this tensor has failed.
        for _ in range(2 if self.bad_indices else 0):
            with contextlib.suppress(IndexError, RuntimeError):
                return self.seen.append(contents(tensor))
        return self.seen.append(None if self.bad_indices else contents(tensor))

    def shape(self):
        while True:
            shape = [self.choose.choice(self.scale.sizes) for _ in range(self.choose.choice([1, 2, 2, 3, 4, 4]))]
            if self.scale.least_elements <= torch.Size(shape).numel() <= self.scale.most_elements:
                return shape

    def new_size(self, x, dim):
        """One for a result that is like `x` in its other dimensions."""
        room = MOST_RESULT_ELEMENTS // max(x.shape[dim], x.numel() // x.shape[dim])
        return min(room, self.choose.choice(self.scale.sizes[:-1]))

    def new(self, shape):
        return torch.randint(-3, 4, shape, generator=self.data).float().to(self.device)

    def scalar(self):
        return self.scalars.randint(-2, 3)

    def pick(self):
        return self.pool[-1] if self.choose.random() < 0.5 else self.choose.choice(self.pool)

    def dim(self, x):
        return self.choose.randrange(x.dim())

    def like(self, shape):
        """A tensor that broadcasts to the shape: from the pool, if one does or can be made to."""
        for x in self.choose.sample(self.pool, len(self.pool)):
            if x.dim() <= len(shape) and all(a in (1, b) for a, b in zip(x.shape[::-1], shape[::-1], strict=False)):
                return x
            if x.numel() == torch.Size(shape).numel():
                return x.reshape(shape)
        return self.new([size if self.choose.random() < 0.7 else 1 for size in shape])

    def index(self, limit, shape):
        bad = self.choose.random() < 0.3 and self.bad_indices
        return (torch.randint(limit, shape, generator=self.data) + limit * bad).to(self.device)

    def image(self):
        x = self.pick()
        x = x.reshape([1] * (4 - x.dim()) + list(x.shape))
        return x[:, :70]

    def step_view(self):
        x = self.pick()
        d = self.dim(x)
        start = int(self.choose.random() * x.shape[d])  # one draw, whatever the size
        return self.choose.choice(
            [
                lambda: x.permute(self.choose.sample(range(x.dim()), x.dim())),
                lambda: x[(slice(None),) * d + (slice(start, None, self.choose.randint(1, 2)),)],
                lambda: x.select(d, start) if x.dim() > 1 else x[None],
                lambda: x.reshape(-1, x.shape[d]),
                lambda: x.flatten(),
                lambda: x.diagonal(0, 0, -1) if x.dim() > 1 else x.unfold(0, start + 1, start + 1),
            ]
        )()

    def step_unary(self):
        x, s = self.pick(), self.scalar()
        return self.choose.choice(
            [
                x.relu,
                x.neg,
                x.abs,
                x.clone,
                x.contiguous,
                lambda: x * s,
                lambda: x + s,
                lambda: torch.full_like(x, s),
                lambda: (x * 9).bfloat16().float(),
                lambda: x.long().add(s).float(),
                lambda: (x > s).float(),
                lambda: (x.double() * 2).float(),
                lambda: x.erfc().mul(2).floor(),
                lambda: x.flip(0),
                lambda: (x.view(torch.int32) & 0x7F800000).eq(0x40000000).float(),
                lambda: x.relu() + x.relu() * s,
            ]
        )()

    def step_binary(self):
        a = self.pick()
        b, s = self.like(a.shape), self.scalar()
        return self.choose.choice(
            [
                lambda: a + b,
                lambda: b * a,
                lambda: a.sub(b, alpha=s),
                lambda: a.maximum(b),
                lambda: a.where(a > b, b * s),
                lambda: torch.cat([a, b.expand_as(a)], self.dim(a)),
                lambda: (a + s) * (a + self.scalar()),
            ]
        )()

    def step_write(self):
        x = self.target = self.pick()
        other, s = self.like(x.shape), self.scalar()
        write = self.choose.choice(
            [
                x.add_,
                x.mul_,
                x.copy_,
                lambda y: x.add_(y).mul_(s),
                lambda y: torch.sub(y, x, out=x),
                lambda _: x.fill_(s),
                lambda _: x.relu_(),
                lambda y: x.copysign_(y * 2 + 1),
                lambda _: x.view(torch.int32).bitwise_and_(0x7FFFFFFF),
            ]
        )
        # Where operands overlap, the CPU's result is undefined and ours is that of a copy, unless it is refused.
        overlaps = other.untyped_storage() is x.untyped_storage()
        if overlaps and (self.device == "cpu" or (is_dense(x) and is_dense(other))):
            other = other.clone()
        write(other)

    def step_reduce(self):
        x = self.pick()
        dims = self.choose.sample(range(x.dim()), self.choose.randint(1, x.dim()))
        return self.choose.choice([x.sum, x.amax, x.amin])(
            dims, keepdim=len(dims) == x.dim() or self.choose.random() < 0.6
        )

    def step_product(self):
        x = self.pick()
        columns = self.new_size(x, -1)
        if self.choose.random() < 0.3 and x.shape[-2:][0] <= 70:
            return x @ x.mT if x.dim() > 1 else x[None] @ x[:, None]
        return F.linear(x, self.like([columns, x.shape[-1]]).expand(columns, x.shape[-1]), self.new([columns]))

    def step_image(self):
        x = self.image()
        channels, side = x.shape[1], self.choose.choice([1, 3])
        groups = self.choose.choice([1, channels])
        weight = self.new([channels, channels // groups, side, side])
        return self.choose.choice(
            [
                lambda: F.conv2d(x, weight, None, self.choose.randint(1, 2), side // 2, 1, groups),
                lambda: F.conv_transpose2d(x, weight, self.new([channels]), 1, side // 2, 0, groups),
                lambda: F.max_pool2d(x, 3, 1, 1),
            ]
        )()

    def step_gather(self):
        x = self.pick()
        d = self.dim(x)
        if self.choose.random() < 0.6:
            return x.index_select(d, self.index(x.shape[d], [self.new_size(x, d)]))
        return x.gather(d, self.index(x.shape[d], x.shape))

    def step_scatter(self):
        x = self.pick()
        d = self.dim(x)
        values = self.like(x.shape).expand(x.shape) * 1
        if self.choose.random() < 0.5:
            self.target = x
            x.index_add_(d, self.index(x.shape[d], [x.shape[d]]), values) if x.is_contiguous() else x.add_(values)
            return None
        kind, include_self = self.choose.choice(["sum", "amax", "amin"]), self.choose.random() < 0.5
        return x.scatter_reduce(d, self.index(x.shape[d], x.shape), values, kind, include_self=include_self)

    def step_gradient(self):
        x = self.image().detach().requires_grad_()
        weight = self.new([x.shape[1], x.shape[1], 1, 1]).requires_grad_()
        y = F.conv2d((F.conv2d(x, weight) * 2 + x).relu(), weight).clamp(-2.5, 2.5)
        if self.choose.random() < 0.5:
            self.read(y.detach()[0, 0, 0, 0])
        return self.choose.choice(torch.autograd.grad(y, [x, weight], torch.ones_like(y))).contiguous()

    def step_draw(self):
        return (torch.rand(self.pick().shape, device=self.device) * 5).floor() if self.draws else self.new(self.shape())

    def step_read(self):
        self.read(self.pick())


def contents(tensor):
    """These compare as `tolist()` would, and far more quickly. Adding zero turns -0.0 into 0.0."""
    return tensor.shape, (tensor.detach().cpu() + 0.0).numpy().tobytes()


def is_dense(x):
    return x.permute(sorted(range(x.dim()), key=x.stride, reverse=True)).is_contiguous()


STEPS = [name for name in vars(Program) if name.startswith("step_")]
STEPS += ["step_view", "step_unary", "step_binary", "step_write"] * 2


def check(seed, configs, scale=SMALL, threads=None):
    """Runs the program twice, with new scalars, by default and under each of the configs."""
    for scalar_seed in (seed, seed + 1):
        first = Program(seed, scalar_seed, "cpu", scale=scale)
        if first.draws:
            first.device = "singa"
        with torch.singa.config(schedule="eager"):
            expected = first.run()
        for config in [{}, *configs]:
            # Guard bytes turn the arena off, so only some runs have them.
            guard_bytes = scalar_seed != seed and seed % 4 == 0
            settings = with_settings(
                any_size=True,
                guard_bytes=guard_bytes,
                short_windows=seed % 3 == 0,
                least_memory=seed % 5 < 2 and not config,
            )
            with settings, torch.singa.config(**config), thread_count(threads or torch.get_num_threads()):
                actual = Program(seed, scalar_seed, "singa", first.clamps, scale=scale).run()
            if actual != expected:
                raise AssertionError(f"program {seed} with scalars {scalar_seed} differs under {config}")


def check_sizes(seed):
    """Runs one program at many sizes, so that its plans are bound to them. Every other one runs in windows."""
    clamps, runs = set(), []
    for scale in RESIZED:
        reference = Program(seed, seed, "cpu", scale=scale)
        reference.clamps = clamps  # which are shared, so that the graphs have one structure
        if reference.draws:
            return
        reference.run()
    for scale in RESIZED:
        reference = Program(seed, seed, "cpu", scale=scale)
        reference.clamps |= clamps
        runs.append((scale, reference.run(), reference.clamps))
    with with_settings(any_size=True, short_windows=seed % 2 == 1, least_memory=seed % 5 == 0):
        for scale, expected, clamps in runs:
            if Program(seed, seed, "singa", clamps, scale=scale).run() != expected:
                raise AssertionError(f"program {seed} differs with the sizes {scale.sizes}")


def with_bad_indices(seed, disable, short_windows=False):
    with with_settings(any_size=True, short_windows=short_windows), torch.singa.config(disable=[*disable, "defer"]):
        results = Program(seed, seed, "singa", set(range(45)), bad_indices=True).run()
        with contextlib.suppress(IndexError, RuntimeError):
            torch.singa.synchronize()
    return results


def check_errors(seed):
    """With bad indices, fusion and the memory passes change neither which tensors fail nor the others' values."""
    # Which stores are dead, and which check fails first, is the program's meaning here, so those two stay on.
    meaning = ("dead_code", "common_subexpressions")
    others = [name for name in PASSES if name not in meaning]
    assert with_bad_indices(seed, []) == with_bad_indices(seed, others), f"program {seed} fails differently"
    in_windows = with_bad_indices(seed, meaning, short_windows=True)
    assert in_windows == with_bad_indices(seed, meaning), f"program {seed} fails differently in windows"


if __name__ == "__main__":
    count, start = int(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else 0
    for seed in range(start, start + count):
        several = {"disable": random.Random(seed).sample(PASSES, 4)}
        check(seed, [CONFIGS[seed // 2 % len(CONFIGS)] if seed % 2 else several])
        if seed % 4 < 2:
            check_sizes(seed)
        if seed % SEEDS_PER_HUGE_PROGRAM == SEEDS_PER_HUGE_PROGRAM - 1:
            check(seed, [], HUGE, threads=random.Random(seed).randint(2, 64))
    print(f"{count} programs agree")
