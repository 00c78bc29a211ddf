"""Plugins that keep tensors in awkward places. Each maps [B, n] to [B, n]."""

import copy
import functools

import torch
from torch import nn


class Stored(nn.Module):
    def __init__(self, n):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(n, n) / n**0.5)
        self.bias = nn.Parameter(torch.rand(n))
        self.register_buffer("shift", torch.ones(n, n).tril().view(1, n, n))

    def forward(self, x):
        return x @ self.weight + self.bias + self.shift[0, 1]


class Initialised(Stored):
    def __init__(self, n):
        super().__init__(n)
        nn.init.trunc_normal_(self.weight, std=0.02)
        nn.init.trunc_normal_(self.bias)
        self.weight.data[0].zero_()
        self.spare = nn.LSTM(n, n // 4)
        nn.init.orthogonal_(self.spare.weight_hh_l0)
        self.again = copy.deepcopy(nn.Linear(n, n))


class Table(Stored):
    def __init__(self, n):
        super().__init__(n)
        self.register_buffer("table", torch.arange(n).float().cos(), persistent=False)
        self.rates = torch.linspace(0, 1, 4).tolist()

    def forward(self, x):
        return x @ self.weight * self.table.to(x.dtype) + self.rates[1]


class Placed(Stored):
    def __init__(self, n):
        super().__init__(n)
        self.place = {"device": self.weight.device}

    def forward(self, x):
        return x @ self.weight + torch.ones(1, **self.place, dtype=x.dtype)


class Reader(Stored):
    """It reads large tensors in every way."""

    def __init__(self, n):
        super().__init__(n)
        large = functools.partial(torch.full, (n, n))
        self.numbers = [
            large(1.0).sum().item(),
            large(2.0).tolist()[1][1],
            float(large(3.0).numpy()[1, 1]),
            copy.deepcopy(large(4.0))[1, 1].item(),
            torch.tensor([large(5.0)[1, 1]]).item(),
            torch.Tensor([large(6.0)[1, 1]]).item(),
            large(7.0).t().reshape(-1)[3].item(),
            large(8.0).to_sparse().values()[0].item(),
        ]

    def forward(self, x):
        return x @ self.weight + sum(self.numbers)


class Summed(Stored):
    """It needs the values of its stored tensors."""

    def __init__(self, n):
        super().__init__(n)
        self.weight.data /= self.weight.norm().item() + self.shift.sum().item()


class Hidden(Stored):
    def __init__(self, n):
        super().__init__(n)
        step, eye = torch.ones(n), torch.eye(n)
        self.plain = eye * step
        step += 1  # Too late to change `plain`.
        eye.add_(step)
        self.nested = {"tables": [eye.flip(0)]}
        self.apply_eye = lambda x: x @ eye.to(x.dtype)

    def forward(self, x):
        return self.apply_eye(x @ (self.plain + self.nested["tables"][0]).to(x.dtype)) @ self.weight


class Seeded(Stored):
    """Its table depends on how many numbers were drawn before it."""

    def __init__(self, n):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            super().__init__(n)
            torch.manual_seed(0)
            nn.init.trunc_normal_(self.weight)
            self.table = torch.randn(n, n)
            self.order = torch.randperm(n)
        self.own = torch.randn(n, n, generator=torch.Generator().manual_seed(1))

    def forward(self, x):
        return (x @ (self.table + self.own).to(x.dtype))[:, self.order] @ self.weight


class Ordered(nn.Module):
    """It keeps its seeded draws as Python numbers."""

    def __init__(self, n):
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            self.fc = nn.Linear(n, n)
            self.order = torch.multinomial(torch.ones(n), n).tolist()

    def forward(self, x):
        return self.fc(x)[:, self.order]


class Direct(nn.Linear):
    """Its large tensors go straight into parameters."""

    def __init__(self, n):
        super().__init__(n, n)
        self.others = nn.ParameterList([nn.Parameter(make(n, n)) for make in (torch.randn, torch.zeros, torch.eye)])
        self.register_buffer("table", torch.arange(n).float().cos(), persistent=False)
        nn.init.trunc_normal_(self.bias)


class Scaled(nn.Linear):
    def __init__(self, n):
        super().__init__(n, n)
        for number in range(32):
            self.register_parameter(f"other{number}", nn.Parameter(torch.randn(n, n) * 0.02))


class Wrapped(nn.Module):
    def __init__(self, n):
        super().__init__()
        self.plain = torch.zeros(n, n)
        self.weight = nn.Parameter(self.plain)
        self.plain += 1

    def forward(self, x):
        return x @ self.weight + x @ self.plain


class Listed(Stored):
    def __init__(self, n):
        super().__init__(n)
        weight = self.weight
        self.again, self.product = [self.shift], lambda x: x @ weight

    def forward(self, x):
        return self.product(x) + self.again[0][0, 1].to(x.dtype)


class Viewed(Stored):
    def __init__(self, n):
        super().__init__(n)
        nn.init.eye_(self.weight)
        nn.init.ones_(self.bias)
        self.row, self.start = self.weight.detach()[1], self.bias[:1]

    def forward(self, x):
        return x @ self.weight + self.row + self.start


class Tagged(nn.Parameter):
    pass


class Marked(Stored):
    def __init__(self, n):
        super().__init__(n)
        self.weight = Tagged(self.weight.data)
        self.weight.decays = False
        self.bias.register_hook(torch.zeros_like)


class Displaced(nn.Module):
    """A tie replaces its weight, and its list keeps the first one."""

    def __init__(self, n):
        super().__init__()
        self.weight = nn.Parameter(torch.eye(n))
        self.first = [self.weight]

    def forward(self, x):
        return x @ self.weight @ self.first[0]


@functools.lru_cache
def ramp(n, purpose):
    return torch.arange(n * n).view(n, n) / n**2


class Cached(Stored):
    def __init__(self, n):
        super().__init__(n)
        self.register_buffer("saved", ramp(n, "saved"))
        self.scale = nn.Parameter(ramp(n, "copied").clone())

    def forward(self, x):
        return x @ self.saved @ self.scale + ramp(x.shape[1], "copied")[1].to(x.dtype)


@functools.lru_cache
def shared_table(n, make):
    return {
        "masked": lambda: torch.ones(n, n).tril(),
        "written": lambda: torch.empty(n, n).copy_(torch.arange(n)),
        "untouched": lambda: torch.full([n, n], 3.0),
        "drawn": lambda: torch.randn(n, n, generator=torch.Generator().manual_seed(0)),
    }[make]()


class Shared(nn.Module):
    def __init__(self, n, make):
        super().__init__()
        self.fc = nn.Linear(n, n)
        self.register_buffer("table", shared_table(n, make), persistent=False)


@functools.lru_cache
def shared_layer(n):
    return nn.Linear(n, n)


class Borrowing(nn.Module):
    def __init__(self, n):
        super().__init__()
        self.unregistered = [shared_layer(n)]


class Keeping(nn.Module):
    """It stores what `Deriving` reads."""

    def __init__(self, n, kind):
        super().__init__()
        if kind == "table":
            self.register_buffer("table", shared_table(n, "masked"))
        else:
            self.layer = shared_layer(n)


class Deriving(nn.Module):
    def __init__(self, n, kind):
        super().__init__()
        shared = shared_table(n, "masked") if kind == "table" else shared_layer(n).weight.detach()
        self.register_buffer("corner", torch.eye(4) @ shared[:4, :4], persistent=False)


class Failing(nn.Module):
    def __init__(self, n):
        ramp(n, "failed")
        raise ValueError("no")
