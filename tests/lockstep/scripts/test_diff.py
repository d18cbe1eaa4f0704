"""What `diff` answers. The corpus in benchmarks/faults has the common faults, and these are the other kinds."""

import json
from pathlib import Path

import pytest

from benchmarks.faults import diff_case, is_placed
from benchmarks.faults.cases import FAULTS, HARMLESS
from lockstep.scripts.diff import diff
from lockstep.scripts.record import Options, make_record

pytestmark = pytest.mark.usefixtures("forked")

SCRIPT = """
import copy, functools, torch, torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.shift, self.body = nn.Parameter(torch.randn(12)), nn.Linear(12, 32)
        self.drop, self.head = nn.Dropout(0.0), nn.Linear(32, 5)

    def forward(self, x):
        return self.head(self.drop(self.body(x + self.shift).tanh()))

model = Net()
inputs, labels = torch.randn(160, 12), torch.randint(5, (160,))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
# ready
for x, y in DataLoader(TensorDataset(inputs, labels), 16):
    with torch.autocast("cpu", torch.bfloat16, enabled=False):
        loss = F.cross_entropy(model(x), y)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    # stepped
"""
BF16 = ("enabled=False", "enabled=True")
DROPOUT = ("Dropout(0.0)", "Dropout(0.2)")
FLIPPED = ("model(x), y", "model(x.flip(0)), y.flip(0)")
ONE_GRADIENT = ("optimizer.step()", "model.body.weight.grad *= 1.1; optimizer.step()")
SCALED = [
    ("bfloat16, enabled=False", "float16"),
    ("# ready", "scaler = torch.amp.GradScaler('cpu', init_scale=2.0**20)"),
    ("loss.backward()", "scaler.scale(loss).backward()"),
    ("optimizer.step()", "scaler.step(optimizer); scaler.update()"),
]
AVERAGED = [
    ("# ready", "average = copy.deepcopy(model)"),
    ("# stepped", "average.head.weight.data.lerp_(model.head.weight.data, 0.01)"),
]
CLIPPED = ("optimizer.step()", "nn.utils.clip_grad_norm_(model.parameters(), 0.01); optimizer.step()")
SCHEDULED = [
    ("# ready", "scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=10, gamma=0.5)"),
    ("# stepped", "scheduler.step()"),
]
WARMED_UP = [
    ("# ready", "rate = functools.partial(lambda i, total: min((i + 1) / 8, 1 - i / total), total=100)\n# ready"),
    ("# ready", "scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, rate)"),
    SCHEDULED[1],
]
NORMALIZED = ("nn.Dropout(0.0)", "nn.BatchNorm1d(32)")
DRAW = ("# stepped", "torch.rand(1)")
CRITIC = [
    ("# ready", "critic = nn.Linear(5, 1); other = torch.optim.SGD(critic.parameters(), lr=0.1)"),
    ("# stepped", "critic(model(x).detach()).square().mean().backward(); other.step(); other.zero_grad()"),
]


@pytest.fixture(scope="module")
def records():
    return {}


@pytest.fixture
def compare(script, records, tmp_path_factory):
    """The script with the edits in `both`, against the same with `edits` too. It sets no seed."""

    def run(*edits, both=(), **options):
        options = Options(**options)
        if (key := (*both, options)) not in records:
            records[key] = make_record(script(SCRIPT, *both), tmp_path_factory.mktemp("record"), Path("log"), options)
        return diff(records[key], script(SCRIPT, *both, *edits), Path(), options)

    return run


def place(result):
    assert result["same"] is False, result["explanation"]
    return "{step} {kind} {name}".format(**result["first"])


@pytest.mark.parametrize(
    ("edits", "both"),
    [
        ([FLIPPED], []),
        ([("model = Net()", "model = nn.Sequential(nn.Identity(), Net())")], []),
        ([("optimizer.step()", "optimizer.step(lambda: loss)")], [DROPOUT]),
        ([("labels), 16", "labels + 1), 16"), ("model(x), y", "model(x), y - 1")], []),
        ([BF16], [CLIPPED]),
        ([FLIPPED], CRITIC),
        ([("step_size=10", "step_size=1"), ("scheduler.step()", "pass")], SCHEDULED),
    ],
    ids=["rows", "renamed", "closure", "labels", "bf16", "two models", "schedule by epochs"],
)
def test_a_harmless_change_passes(compare, edits, both):
    result = compare(*edits, both=both)
    assert (result["same"], result["first"], result["steps"]) == (True, None, 5), result["explanation"]


@pytest.mark.parametrize(
    ("edit", "both", "first", "words"),
    [
        (("torch.randn(12)", "torch.randn(12) / 2"), [], "1 weights shift", "starts from other values"),
        (("inputs, labels),", "inputs * 2, labels),"), [], "1 input Net", "is 2.0 times"),
        (("inputs, labels),", "inputs, labels // 2),"), [], "1 input Net", "the DataLoader's item 1"),
        (("self.shift).tanh()", "self.shift).sin()"), [], "1 output drop", "%. That of body still agrees"),
        (("loss.backward()", "(2 * loss).backward()"), [], "1 gradient head.weight", "Every gradient is 2.0 times"),
        (("(x), y)", "(x), y, label_smoothing=0.1)"), [], "1 gradient head.weight", "The outputs agree"),
        (("loss.backward()", "(2 * loss).backward()"), [CLIPPED], "1 gradient head.weight", "Before clipping, every"),
        (("(), 99)", "(), 50)"), [CLIPPED, ("(), 0.01)", "(), 99)")], "1 hyperparameter head.weight", "norm of 50"),
        (ONE_GRADIENT, [], "1 gradient body.weight", "1.1 times"),
        (ONE_GRADIENT, [BF16], "1 gradient body.weight", "1.1 times"),
        (("optimizer.step()", "optimizer.step(); optimizer.step()"), [], "2 gradient head.weight", "called no model"),
        (("lr=0.01", "lr=0.01, eps=1e-6"), [], "1 hyperparameter shift", "eps is 1e-06"),
        (("scheduler.step()", "pass"), SCHEDULED, "2 hyperparameter shift", "count of steps is 0"),
        (("gamma=0.5", "gamma=0.1"), SCHEDULED, "1 hyperparameter shift", "StepLR's gamma is 0.1"),
        (("# ready", "model.head = copy.deepcopy(model.head)"), [], "1 update head.weight", "was not updated"),
        (("# stepped", "model.shift.data.clamp_(-1, 1)"), [], "1 update shift", "outside the optimizer"),
        (("data, 0.01", "data, 0.1"), AVERAGED, "1 update head.weight", "in the copy of Net outside"),
        (("total=100", "total=400"), WARMED_UP, "1 hyperparameter shift", "LambdaLR's total is 400"),
        (("1d(32)", "1d(32, track_running_stats=False)"), [NORMALIZED], "1 buffer drop", "statistics in the candidate"),
        (("# stepped", "torch.manual_seed(0)"), [DROPOUT], "2 output drop", "numbers in steps 2 and 3"),
        (("lr=0.1", "lr=0.2"), CRITIC, "1 hyperparameter weight", "Linear's weight"),
        (("# ready", "model.eval()"), [DROPOUT], "1 output drop", "eval() mode"),
    ],
)
def test_a_fault_is_placed_and_described(compare, edit, both, first, words):
    result = compare(edit, both=both)
    assert place(result) == first
    assert words in result["explanation"]


def test_no_difference_is_listed_before_the_first(compare):
    """The scheduler's count of steps differs from step 2 on, and foretells what step 3 shows."""
    result = compare(("scheduler.step()", "[scheduler.step() for _ in range(5)]"), both=SCHEDULED)
    assert place(result) == "3 hyperparameter shift"
    assert min(row["step"] for row in result["compared"] if row["kind"] == "hyperparameter") == 3


def test_errors_do_not_add_up_over_the_steps(script):
    """They do between two records, of which neither has restarted from the other's weights."""
    chaotic, options = [("lr=0.01", "lr=1"), ("(160", "(320")], Options(steps=20)
    baseline = make_record(script(SCRIPT, *chaotic), Path("baseline"), Path("log"), options)
    flipped = script(SCRIPT, *chaotic, FLIPPED)
    free = diff(baseline, make_record(flipped, Path("flipped"), Path("log"), options), Path(), options)
    restarted = diff(baseline, flipped, Path(), options)
    worst = [max(row["error"] for row in own["compared"] if row["kind"] == "gradient") for own in (free, restarted)]
    assert restarted["same"]
    assert worst[0] > 10 * worst[1] > 0


def test_one_wrong_element_shows_although_a_record_keeps_few(compare):
    edit = ("optimizer.step()", "model.body.weight.grad[7, 3] += 0.1; optimizer.step()")
    assert place(compare(edit, megabytes=0.002)) == "1 gradient body.weight"
    assert compare(FLIPPED, megabytes=0.002)["same"]


def test_further_draws_between_steps_hide_no_fault_and_are_none(compare):
    result = compare(DRAW, both=[DROPOUT])
    assert result["same"]
    assert "more random numbers before step 2" in result["notes"][0]
    assert place(compare(("# ready", "torch.rand(1)"), ONE_GRADIENT, both=[DROPOUT])) == "1 gradient body.weight"
    rewound = [("# ready", "state = torch.get_rng_state()"), ("# stepped", "torch.set_rng_state(state)")]
    assert "masks repeat" in compare(*rewound, both=[DROPOUT])["explanation"]


def test_steps_that_a_grad_scaler_skips_are_named(compare):
    result = compare(*SCALED)
    assert result["same"]
    assert "GradScaler overflowed" in result["notes"][0]


class TestWhatWasNotSeenIsNotTheSame:
    def test_a_scheduler_that_only_one_side_has(self, compare):
        result = compare(*SCHEDULED)
        assert result["same"] is None
        assert "only the candidate has a StepLR" in result["explanation"]
        by_hand = [("# stepped", "optimizer.param_groups[0]['lr'] *= 0.5")]
        scheduled = [SCHEDULED[0], ("step_size=10", "step_size=1"), (by_hand[0][1], "scheduler.step()")]
        assert compare(*scheduled, both=by_hand)["same"]

    def test_clipping_that_only_one_side_has(self, compare):
        result = compare(CLIPPED, ("(), 0.01)", "(), 99)"))
        assert result["same"] is None
        assert "only the candidate calls clip_grad_norm_" in result["explanation"]

    def test_samples_that_further_draws_have_changed(self, compare):
        result = compare(DRAW, both=[("model(x)", "model(x + torch.randn_like(x))")])
        assert result["same"] is None
        assert "torch.Generator" in result["explanation"]

    def test_a_seed_that_is_set_again(self, compare):
        result = compare(("# stepped", "torch.manual_seed(0)"), both=[DROPOUT], steps=2)
        assert result["same"] is None
        assert "Only the candidate seeds torch again" in result["explanation"]

    def test_other_dropout_masks(self, compare):
        draw = ("# ready", "torch.manual_seed(1)")
        result = compare(draw, both=[DROPOUT])
        assert result["same"] is None
        assert "dropout=false" in result["explanation"]
        assert compare(draw, both=[DROPOUT], dropout=False)["same"]
        decay = ("# stepped", "optimizer.param_groups[0]['lr'] *= 0.9")
        assert place(compare(draw, decay, both=[DROPOUT])) == "2 hyperparameter shift"

    def test_weights_that_are_laid_out_otherwise(self, compare):
        transposed = "w = model.head.weight; w.data = w.data.T.contiguous(); model.head.forward = lambda x: x @ w"
        result = compare(("# ready", transposed))
        assert result["same"] is None
        assert "axes in another order" in result["explanation"]

    def test_an_optimizer_that_has_not_stepped(self, compare):
        result = compare(("lr=0.1", "lr=0.2"), both=CRITIC[:1])
        assert result["same"] is None
        assert "has not stepped" in result["explanation"]

    def test_gradients_that_all_overflow(self, compare):
        assert compare(*SCALED, ("2.0**20", "2.0**40"))["same"] is None

    def test_a_script_that_ends_early(self, compare):
        assert "ended after step 1" in compare(("# stepped", "break"))["explanation"]


class TestTheCommand:
    @pytest.fixture
    def lockstep_diff(self, command, script, monkeypatch):
        monkeypatch.setattr("shlex.split", lambda text: text.split("+"))  # `command` splits its words at spaces
        script(SCRIPT)
        return lambda candidate, *keys: command(" ".join(["diff python+train.py", candidate, "output_dir=out", *keys]))

    def test_exit_statuses_and_files(self, lockstep_diff, script):
        assert lockstep_diff("python+train.py", "steps=2")[0] == 0
        assert json.loads(Path("out/diff.json").read_text())["steps"] == 2

        script(SCRIPT, ONE_GRADIENT, name="<b>.py")
        status, output = lockstep_diff("python+<b>.py")
        assert status == 1
        assert "step 1: gradient, body.weight" in output
        assert "&lt;b&gt;.py" in Path("out/report.html").read_text()

        script(SCRIPT, ("optimizer.step()", "pass"), name="idle.py")
        status, output = lockstep_diff("python+idle.py")
        assert status == 2
        assert "without a step" in output
        assert not Path("out/diff.json").exists()

    @pytest.mark.parametrize(
        ("words", "complaint"),
        [
            (["python+train.py", "steps=0"], "steps must be"),
            (["python+train.py", "step=3"], "Nearest: steps"),
            (["python+train.py+&&+true"], "without a shell"),
            (["train.py"], "neither a record nor a program"),
            (["."], "no record"),
            ([""], "Give two sides"),
        ],
    )
    def test_mistakes(self, lockstep_diff, words, complaint):
        status, output = lockstep_diff(*words)
        assert status == 2
        assert complaint in output


@pytest.mark.slow
def test_the_corpus(tmp_path):
    """With one seed. test_launchers.py has torch.compile and FSDP2."""
    assert [fault.switch for fault in FAULTS if not is_placed(fault, diff_case(fault, 0, tmp_path))] == []
    changes = [change for change in HARMLESS if change.switch not in ("compile", "fsdp")]
    assert [change.switch for change in changes if not diff_case(change, 0, tmp_path)["same"]] == []
