"""A seeded generator of blocks with random `forward` methods. Every tensor in them has one shape."""

import linecache
import random

import torch
from nn.support import WIDTH
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

VARIABLES = "abcd"

NORMS = [
    *["self.bn({})", "self.bn2({})", "self.bn3({})"] * 2,
    *["self.gn({})", "self.instance({})", "F.group_norm({}, 2, self.gn.weight)"],
    *["self.ln({})", "F.rms_norm({}, (4,), self.ln.weight)"],
    "F.batch_norm({}, self.bn.running_mean, self.bn.running_var, self.bn2.weight, None, self.training)",
]
ACTIVATIONS = [
    *["self.relu({})", "self.relu_in_place({})", "self.silu({})", "F.relu({})", "({}).relu()", "({}).relu_()"],
    *["F.leaky_relu({}, 0.2, True)", "F.gelu(input={})", "self.wrapped({})"],
]
OTHERS = [
    *["self.conv({})", "self.side({})"] * 2,
    *["self.identity({})", "self.dropout({})", "self.pool({})", "({}).sin()", "({} * 0.5)", "F.softmax({}, 1)"],
    *["self.gate({})", "self.stack({})", "self.depthwise({})", "self.dense({})", "self.linear({})"],
    *["(self.ln.weight * {})", "({}).transpose(1, 3).transpose(3, 1)", "({}).mul(self.ln.bias)"],
    *["(0 + {})", "({})[:]", "({}).detach()"],
]
BINARY = ["({} + {})"] * 4 + ["torch.add({}, {})", "({} * {})", "({}).add_({})", "({} if self.training else {})"]
CHILDREN = ["self.child({})", "self.helper({})", "self.saving(self.child, {})", "self.saving(self.helper, {})"]
STATEMENTS = [
    *["{v} = {e}"] * 8,
    *["{v} += {e}"] * 3,
    *["{v} = {w}", "{v} = {w} = {e}", "{e}", "{v}.mul_(0.5)", "{v}[:, 0] = 1.0", "{v} /= 2", "{v}, {w} = {e}, {v}"],
    *["seen.append({e})", "self.last = {e}", "{v} = (lambda: {e})()", "seen += [{e} for _ in range(2)]"],
    *["seen.append(self.bn.running_mean * 1)", "seen.append(self.statistic)", "{v} = {e} + torch.rand_like({w})"],
    "{v} = self.relu(self.bn({e}))\n{w} = self.side({v}) + {v}",
    "{v} = self.bn3({e})\n{w} = self.bn2(self.conv({v}))\n{w} += {v}",
    "{v} = self.relu_in_place(self.bn(self.side({e})) + self.bn2(self.side({w})))\n{w} = self.conv({v})",
    "{v} = self.pool(self.relu(self.bn2({e})))",
    "{v} = {w} + self.linear(F.silu(self.linear(self.ln({w}))) * self.linear({e})) * self.ln.bias",
    "{v} = self.ln({e} + {w})\nseen.append({v}.shape[1] * {w}[:1])\n{w} = F.gelu(self.linear({v}))",
    "if {w}.sum() > 0.1:\n{block}\nelse:\n{other}",
    "if self.training:\n{block}",
    "for _ in range(2):\n{block}",
    "for _ in range(2):\n{block}\n    if self.training:\n        break\n{other}",
    "with torch.no_grad():\n{block}",
    "try:\n{block}\n    self.table['missing']\n{other}\nexcept KeyError:\n    {v} = {e}",
    "try:\n{block}\nfinally:\n{other}",
    "try:\n    {v} = self.fails({e})\nexcept KeyError:\n    pass",
]


class Gate(nn.Module):
    def forward(self, x):
        return x * x.mean((2, 3), keepdim=True).sigmoid()


class Wrapped(nn.Module):
    def forward(self, x):
        # PyTorch's hardswish cannot be the reference: on CUDA it has float32's 1/6, also in float64.
        return F.gelu(x, approximate="tanh")


class Fails(nn.Module):
    def __init__(self):
        super().__init__()
        self.bn, self.table = nn.BatchNorm2d(WIDTH), {}

    def forward(self, x):
        y = self.bn(x)
        scale = self.table["missing"]
        return F.relu(y) * scale


class Dense(nn.Module):
    def __init__(self):
        super().__init__()
        self.norms = nn.ModuleList(nn.BatchNorm2d(count * WIDTH) for count in (1, 2, 3))
        self.convs = nn.ModuleList(nn.Conv2d(count * WIDTH, WIDTH, 1) for count in (1, 2, 3))

    def forward(self, x):
        features = [x]
        for norm, conv in zip(self.norms, self.convs, strict=True):
            features.append(conv(norm(torch.cat(features, 1)).relu()))
        return features[-1]


class Generated(nn.Module):
    """The children that a generated method may call."""

    checkpoints = True

    def __init__(self, child):
        super().__init__()
        self.conv, self.side = nn.Conv2d(WIDTH, WIDTH, 1), nn.Conv2d(WIDTH, WIDTH, 1, bias=False)
        self.bn, self.bn2, self.bn3 = (nn.BatchNorm2d(WIDTH, momentum=each) for each in (0.1, 0.7, None))
        self.gn, self.instance = nn.GroupNorm(2, WIDTH), nn.InstanceNorm2d(WIDTH, affine=True)
        self.ln, self.linear = nn.LayerNorm(4), nn.Linear(4, 4)
        self.relu, self.relu_in_place, self.silu = nn.ReLU(), nn.ReLU(inplace=True), nn.SiLU()
        self.identity, self.dropout, self.pool = nn.Identity(), nn.Dropout(0.2), nn.MaxPool2d(3, 1, 1)
        self.stack = nn.Sequential(nn.Conv2d(WIDTH, WIDTH, 1), nn.BatchNorm2d(WIDTH))
        self.gate, self.wrapped, self.fails, self.dense, self.child = Gate(), Wrapped(), Fails(), Dense(), child
        self.depthwise = nn.Conv2d(WIDTH, WIDTH, 3, padding=1, groups=WIDTH)
        self.table, self.last = {}, None

    @property
    def statistic(self):
        return self.bn2.running_var.clone()

    def saving(self, function, x):
        return checkpoint(function, x, use_reentrant=False) if self.checkpoints else function(x)


def expression(draw, depth, forms):
    if depth == 0 or draw.random() < 0.15:
        return draw.choice(VARIABLES)
    form = draw.choice(draw.choice([NORMS, NORMS, ACTIVATIONS, ACTIVATIONS, OTHERS, OTHERS, BINARY, BINARY, forms]))
    return form.format(*(expression(draw, depth - 1, forms) for _ in range(form.count("{}"))))


def block(draw, length, forms, depth=2):
    lines = []
    for _ in range(length):
        form = draw.choice([each for each in STATEMENTS if depth or "{block}" not in each])
        inner = {name: block(draw, draw.randint(1, 2), forms, depth - 1) for name in ("block", "other") if name in form}
        v, w = draw.sample(VARIABLES, 2)
        lines += form.format(v=v, w=w, e=expression(draw, draw.randint(1, 4), forms), **inner).splitlines()
    return "\n".join(f"    {line}" for line in lines)


def method(draw, name, length, forms, result):
    start = "    b, seen = a.cos(), []\n    c = self.conv(a)\n    d = c + b"
    return f"def {name}(self, a):\n{start}\n{block(draw, length, forms)}\n    return {result}\n"


def generate(seed):
    """A block with a child of the same kind, and the source of their methods."""
    draw = random.Random(seed)
    results = ", ".join(draw.sample(VARIABLES, draw.randint(1, 3)))
    source = "".join(
        [
            method(draw, "inner", draw.randint(0, 2), NORMS, expression(draw, 3, NORMS)),
            method(draw, "helper", draw.randint(0, 2), NORMS, expression(draw, 3, NORMS)),
            method(draw, "forward", draw.randint(2, 6), CHILDREN, f"{expression(draw, 3, CHILDREN)}, {results}, seen"),
        ]
    )
    name, namespace = f"<program {seed}>", {"torch": torch, "F": F, "__name__": __name__}
    linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
    exec(compile(source, name, "exec"), namespace)
    child = type("Child", (Generated,), {"forward": namespace["inner"]})(None)
    return type("Parent", (Generated,), {name: namespace[name] for name in ("forward", "helper")})(child), source
