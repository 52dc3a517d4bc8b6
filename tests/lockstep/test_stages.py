"""What two runs in lockstep find, and what they let pass."""

import importlib.util
import shutil

import pytest

from tests.lockstep.scripts import TRAIN, compared, is_harmless, places, write
from tests.project import QUICK, ROOT

pytestmark = pytest.mark.slow
PLANTED = ROOT / "benchmarks/lockstep_script.py"


@pytest.mark.parametrize(
    ("base", "changes"),
    [
        (
            ["transformer"],
            "scaled_init norm_eps stays_in_eval wrong_backward adam_by_hand reordered",
        ),
        (
            ["conv"],
            "shifted_stream shifted_labels optimizer_reset evaluation_drops_items norm_by_hand",
        ),
        (["conv", "--amp", "--groups"], "class_weights ddp softmax_in_the_model"),
    ],
)
def test_planted_faults_and_harmless_rewrites(project, base, changes):
    planted = importlib.util.module_from_spec(
        spec := importlib.util.spec_from_file_location("planted", PLANTED)
    )
    spec.loader.exec_module(planted)
    shutil.copy(PLANTED, "train.py")
    answers = compared(
        project, *(f"--change {name}" for name in changes.split()), base=base, flags=["--steps=13"]
    )
    for name, answer in zip(changes.split(), answers, strict=True):
        assert (
            places(answer) == [planted.FAULTS[name]]
            if name in planted.FAULTS
            else is_harmless(answer)
        )


def test_one_pass_finds_several_faults_each_once(project):
    write(
        project,
        each_step="""
        inputs = inputs.flip(1) if on("faults") and step >= 2 else inputs
        optimizer.param_groups[0]["lr"] = 0.02 if on("faults") and step >= 5 else 0.01
        """,
        gradients="net[1].bias.grad *= 3 if on('faults') and step >= 4 else 1",
    )
    [whole] = compared(project, "faults", flags=["--require=rounding"], status=1)
    assert places(whole) == [(2, "batch"), (4, "gradient"), (5, "update")]
    batch, gradient, update = whole["differences"]
    assert "axis 1 is reversed" in batch["cause"] and "3 times" in gradient["cause"]
    assert (gradient["place"], update["size"]) == ("1.bias", pytest.approx(1, rel=1e-3))
    assert update["line"].startswith("train.py:")
    [start] = compared(project, "faults", flags=["--steps=1", "--require=identical"])
    assert "That is for the first 1 step" in start["text"] and "later steps" in start["not_covered"]


def test_accumulation_with_dropout_and_with_batchnorm(project):
    write(project)
    halves, more = compared(project, "halves", "halves more", base=["dropout"])
    assert is_harmless(halves) and "Dropout was off" in halves["text"].partition("\n")[0]
    assert places(more)[0] == (1, "forward") and "0.2 against the baseline's 0.1" in more["cause"]
    [norm] = compared(project, "halves", base=["bn"])
    assert (
        places(norm) == [(1, "forward")]
        and "other groups: 8 against the baseline's 16" in norm["cause"]
    )


def test_eval_mode_is_tried_where_the_steps_end_before_an_evaluation(project):
    write(
        project,
        before="net[3].register_forward_hook(lambda m, _, y: y * (m.training or not on('off')))",
    )
    [found] = compared(project, "off", flags=["--steps=2"])
    assert places(found) == [(2, "evaluation")]


def test_a_baseline_that_does_not_repeat(project):
    write(
        project,
        each_step="inputs = x[torch.randint(96, (16,), generator=own)] if on('loose') else inputs",
        before="own = torch.Generator().manual_seed(int.from_bytes(os.urandom(4), 'big'))",
        gradients="""
        for weight in net.parameters():
            weight.grad *= 1 + 1e-4 * torch.randn(weight.shape, generator=own)
        """,
    )
    [noisy] = compared(project, "nothing")
    assert is_harmless(noisy) and "differs from itself" in noisy["text"]
    [unseeded] = compared(project, "nothing", base=["loose"], flags=["--steps=1"])
    assert places(unseeded)[0] == (1, "batch") and "so seed it" in unseeded["cause"]


def test_padding_is_a_note_and_cutting_is_not(project):
    script = """
        import sys, torch
        from torch import nn
        from torch.nn.utils.rnn import pad_sequence
        texts = [torch.randint(1, 30, (n,)) for n in torch.randint(4, 12, (24,)).tolist()]
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.table, self.head = nn.Embedding(30, 8), nn.Linear(8, 30)
                self.rnn = nn.GRU(8, 8, batch_first=True)
            def forward(self, tokens, labels):
                logits = self.head(self.rnn(self.table(tokens))[0])
                loss = nn.functional.cross_entropy(logits.mT, labels, reduction="sum")
                return {"loss": loss, "logits": logits}
        net = Net()
        optimizer = torch.optim.SGD(net.parameters(), 0.01)
        size, most = 2 if "parts" in sys.argv else 8, 6 if "cut" in sys.argv else 99
        for start in range(0, 24, size):
            own = [text[:most] for text in texts[start : start + size]]
            labels = pad_sequence([text[1:] for text in own], True, -100)
            net(pad_sequence([text[:-1] for text in own], True), labels=labels)["loss"].backward()
            if (start + size) % 8 == 0:
                optimizer.step(), optimizer.zero_grad()
        """
    project.write("train.py", script)
    parts, cut = compared(project, "parts", "cut")
    assert is_harmless(parts) and parts["steps_compared"] == 3
    assert places(cut) == [(1, "batch")] and "(8, 5) against" in cut["cause"]


def test_two_models_with_an_optimizer_each_and_an_average(project):
    script = """
        import copy, sys, torch
        from torch import nn
        on = set(sys.argv).__contains__
        maker, critic = (nn.Sequential(nn.Linear(6, 9), nn.Tanh(), nn.Linear(9, n)) for n in (6, 1))
        average = copy.deepcopy(maker).requires_grad_(False)
        makers = torch.optim.Adam(maker.parameters(), fused=on("fused"))
        critics = torch.optim.Adam(critic.parameters())
        for step in range(4):
            made = maker(torch.randn(8, 6))
            critics.zero_grad()
            (critic(made.detach()).mean() - critic(torch.randn(8, 6) + 1).mean()).backward()
            critics.step()
            makers.zero_grad()
            (-critic(made * 1.5 if on("between") else made).mean()).backward()
            makers.step()
            for kept, weight in zip(average.parameters(), maker.parameters()):
                kept.data.lerp_(weight.data, 0.2 if on("decay") and step else 0.1)
            average(torch.ones(2, 6))
        """
    project.write("train.py", script)
    fused, between, decay = compared(project, "fused", "between", "decay")
    assert is_harmless(fused) and fused["steps_compared"] == 8
    assert places(between)[0] == (2, "forward") and places(decay) == [(4, "update")]


def test_a_swap_and_a_built_in_task(project):
    write(project)
    swap = "--swap=torch.nn.ReLU=torch.nn.SiLU"
    found = project.run("diff", "--json", "--steps=2", swap, *TRAIN).json()
    assert places(found) == [(1, "forward")] and found["differences"][0]["place"] == "3"
    variants = "variant=batchnorm_divide,chained_interp"
    same, other = project.run("diff", "--json", "--steps=all", variants, *QUICK).json()["variants"]
    assert is_harmless(same) and (same["class"], same["steps_compared"]) == ("rounding", 2)
    assert places(other)[0] == (1, "forward")
    project.run("diff", "--steps=2", "--swap=torch.nn.GELU=torch.nn.SiLU", *TRAIN).refused(
        "never fires"
    )


@pytest.mark.parametrize("base", [(), ("flip",)])
def test_long_sums_in_another_layout_are_rounding(project, base):
    project.write(
        "train.py",
        """
        import sys, torch
        from torch import nn
        norm = nn.BatchNorm2d(8, 1e-2 if "eps" in sys.argv else 1e-5)
        net = nn.Sequential(nn.Conv2d(3, 8, 3), norm, nn.Tanh(), nn.Conv2d(8, 1, 1))
        net.to(memory_format=torch.channels_last) if sys.argv.count("flip") % 2 else None
        optimizer = torch.optim.SGD(net.parameters(), 0.1)
        for x in torch.randn(3, 16, 3, 128, 128):
            net(x).square().mean().backward()
            optimizer.step(), optimizer.zero_grad()
        """,
    )
    layout, eps = compared(project, "flip", "flip eps", base=base)
    assert is_harmless(layout) and places(eps)[0] == (1, "forward")


def test_outputs_in_another_form_are_held_to_that_form_in_evaluation(project):
    before = """
        if on("log"):
            axis = lambda: 0 if on("slip") and not net.training else 1
            net.forward = lambda x: nn.Sequential.forward(net, x).log_softmax(axis())
        if on("shifted"):
            net.forward = lambda x: nn.Sequential.forward(net, x) + 8
        """
    write(project, before=before)
    sound, slip, unknown = compared(project, "log", "log slip", "shifted")
    assert is_harmless(sound) and places(slip) == [(6, "evaluation")]
    assert "different forms" in unknown["unseen"][0]


def test_a_model_that_one_arm_calls_in_parts(project):
    project.write(
        "train.py",
        """
        import sys, torch
        from torch import nn
        net = nn.Sequential(nn.Sequential(nn.Linear(4, 8), nn.ReLU()), nn.Linear(8, 2))
        gain = lambda: 1.1 if "slip" in sys.argv and not net.training else 1
        call = (lambda x: net[1](net[0](x) * gain())) if sys.argv.count("parts") % 2 else net
        optimizer, x = torch.optim.SGD(net.parameters(), 0.1), torch.randn(5, 8, 4)
        for batch in x[:3]:
            call(batch).square().mean().backward()
            optimizer.step(), optimizer.zero_grad()
        net.eval()
        with torch.no_grad():
            call(x[3]), call(x[4])
        """,
    )
    sound, slip = compared(project, "parts", "parts slip")
    assert is_harmless(sound) and "16 items evaluated" in sound["covered"]
    assert places(slip) == [(3, "evaluation")]
    assert is_harmless(*compared(project, "parts", base=["parts"]))
    assert places(*compared(project, "parts", base=["parts", "slip"])) == [(3, "evaluation")]


def test_what_is_seen_of_a_moved_dropout_changed_weights_and_another_model(project):
    write(
        project,
        before="""
        import copy
        if on("moved"):
            net = nn.Sequential(*net[:4], net[5], net[4])
        """,
        after="""
        if on("copy") and not on("itself"):
            net = copy.deepcopy(net)
            net[5].bias.data += on("averaged")
        with torch.no_grad():
            net.eval()(x[96:]), net[1].weight.mul_(0.5 if on("halved") else 1)
        """,
    )
    moved, halved = compared(project, "halves moved", "halved", base=["dropout"])
    assert "Dropout follows 4, and the baseline's follows 2" in moved["text"]
    assert "Its weights differ" in halved["cause"]
    assert is_harmless(*compared(project, "itself", base=["copy"]))
    [other] = compared(project, "itself", base=["copy", "averaged"])
    assert "different models" in other["cause"]
