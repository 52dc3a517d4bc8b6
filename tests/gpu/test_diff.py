"""`diff` compares on the device that the code uses, and no probe may end the process there."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import runner

pytestmark = pytest.mark.gpu
OPS = """
import torch

class Silu(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return torch.nn.functional.silu(x)

    @staticmethod
    def backward(ctx, gradient):
        [x] = ctx.saved_tensors
        return gradient * x.sigmoid() if x.is_cuda else torch.ops.aten.silu_backward(gradient, x)

def silu(x):
    return Silu.apply(x)

def out_of_bounds(x):
    return x[torch.tensor([99], device="cuda")]
"""
SCRIPT = """
import torch
from torch import nn
model = nn.Sequential(nn.Embedding(9, 8), nn.Linear(8, 16), nn.SiLU(), nn.Linear(16, 2)).cuda()
optimizer, model = torch.optim.SGD(model.parameters(), 0.1), nn.DataParallel(model)
for _ in range(3):
    model(torch.randint(9, (4,), device="cuda")).square().mean().backward()
    optimizer.step()
print("loss: 1.5")
"""


def diff_script(project, replacement, *options):
    project.write("ops.py", OPS), project.write("train.py", SCRIPT)
    swap = f"--swap=torch.nn.functional.silu=ops.{replacement}"
    return project.run("diff", swap, *options, "task.gpus=all", "--", "python", "train.py")


@pytest.mark.parametrize("options", [(), ("--whole-run",)])
def test_a_backward_that_is_wrong_only_on_cuda(project, gpus, options):
    ended = diff_script(project, "silu", "--require=edge", *options)
    assert ended.status == 1, ended.err
    assert "different: " in ended.out and "gradient" in ended.out and "on cuda" in ended.out


def test_a_kernel_that_asserts_is_an_error_that_says_so(project):
    diff_script(project, "out_of_bounds").refused("A kernel failed", "device-side assert")


def test_an_edge_that_only_the_gpus_kernel_has():
    def clipped(x):
        return F.silu(x.clamp(max=60) if x.is_cuda else x)

    x = torch.randn(8, 16, device="cuda")
    assert runner.diff(F.silu, clipped, (x,)).kind == "edge"
    found = runner.diff(F.silu, lambda x: x * x.sigmoid(), (x,))
    assert found.kind == "rounding" and "on cuda" in found.covered


def by_hand(p, y):
    assert p.is_cuda, "this kernel has no CPU form"
    return -(y * p.log().clamp(min=-100) + (1 - y) * (1 - p).log().clamp(min=-100)).mean()


@pytest.mark.parametrize(
    ("reference", "candidate", "inputs"),
    [
        (F.binary_cross_entropy, by_hand, lambda: torch.rand(2, 8, 4).unbind()),
        (
            F.cross_entropy,
            lambda x, y: -x.log_softmax(1).gather(1, y[:, None]).mean(),
            lambda: (torch.randn(8, 40), torch.arange(32, 40)),
        ),
        (
            lambda x, i: x[i],
            lambda x, i: x.index_select(0, i),
            lambda: (torch.randn(9, 4), torch.arange(9)),
        ),
    ],
)
def test_probes_outside_an_ops_domain_never_reach_the_gpu(reference, candidate, inputs):
    torch.manual_seed(0)
    given = tuple(x.cuda() for x in inputs())
    found = runner.diff(reference, candidate, given)
    assert found.within("edge") and "gradients" in found.covered and not found.provisos
    assert given[0].sum().isfinite()  # the device still works
    wrong = runner.diff(reference, lambda *given: 1.01 * candidate(*given), given)
    assert wrong.kind == "different"


def test_with_no_cpu_form_to_try_first_the_answer_says_what_was_left_out():
    table, tokens = torch.randn(9, 4, device="cuda"), torch.arange(9, device="cuda")
    found = runner.diff(lambda i: F.embedding(i, table), lambda i: table[i], (tokens,))
    assert found.within("rounding") and not found.meets("rounding")
    assert "Not compared: unusual inputs" in str(found)


def test_two_modules():
    def model(activation):
        torch.manual_seed(0)
        return nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 4), activation).cuda()

    tokens = torch.arange(9, device="cuda")
    assert runner.diff(model(nn.ReLU()), model(nn.ReLU()), (tokens,)).kind == "identical"
    assert runner.diff(model(nn.ReLU()), model(nn.SiLU()), (tokens,)).kind == "different"


def test_a_second_name_for_an_autograd_functions_apply_is_swapped_too(project):
    """It needs no GPU, but the newest torch, whose `apply` is native."""
    project.write("ops.py", OPS + "alias = Silu.apply\ndef relu(x):\n    return x.relu()")
    project.write(
        "train.py",
        """
        import ops, torch
        class Net(torch.nn.Linear):
            def forward(self, x):
                return ops.alias(super().forward(x))
        Net(4, 4)(torch.randn(3, 4))
        """,
    )
    for target in ("ops.Silu.apply", "ops.alias"):
        ended = project.run(
            "diff", "--json", f"--swap={target}=ops.relu", "--", "python", "train.py"
        )
        assert ended.json()["class"] == "different", ended.err


def test_a_second_name_that_cannot_be_reached_is_refused(folder):
    folder.write("ops.py", OPS + "alias = Silu.apply")
    folder.write("v.yaml", "rewrites: [{function: ops.Silu.apply, with: torch.relu}]")
    folder.write(
        "use.py", "import ops, runner, torch\nrunner.apply(torch.nn.Linear(2, 2), 'v.yaml')"
    )
    with pytest.raises(AssertionError, match="a second name before the swap"):
        folder.python("use.py")
