"""Real processes, started as users start them."""

import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.faults import command as corpus_command
from benchmarks.faults.forking import forked_scripts
from lockstep.scripts.diff import diff
from lockstep.scripts.record import Options, make_record

pytestmark = pytest.mark.slow

PLAIN = """
import torch, torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

def main():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3))
    loader = DataLoader(TensorDataset(torch.randn(128, 6), torch.randint(3, (128,))), 8)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    # ready
    for x, y in loader:
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()

main()
"""

EVERYTHING = """
import hashlib, random, numpy, torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

def backend(graph, inputs):
    print("graph", graph.code)
    return graph

class Block(nn.Sequential):
    def forward(self, x):
        x = self[1](self[0](x))
        torch._dynamo.graph_break()
        return self[2](x)

torch.manual_seed(0), random.seed(0), numpy.random.seed(0)
whole = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Dropout(0.2))
broken, in_place = Block(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8)), nn.Sequential(nn.Linear(8, 8), nn.GELU())
in_place.compile(backend=backend)
model = nn.Sequential(torch.compile(whole, backend=backend, fullgraph=True), torch.compile(broken, backend=backend))
model.extend([in_place, nn.Dropout(0.1)])
head = nn.Linear(8, 1)
optimizers = [torch.optim.AdamW(model.parameters()), torch.optim.SGD(head.parameters(), 0.1)]
scaler = torch.amp.GradScaler("cpu", init_scale=2.0**19)

@torch.compile(backend=backend, fullgraph=True)
def loss_of(features):
    with torch.autocast("cpu", torch.float16):
        return head(features).float().square().mean()

for (x,) in DataLoader(TensorDataset(torch.randn(64, 6)), 8, shuffle=True, num_workers=1):
    scaler.scale(loss_of(model(x))).backward()
    for optimizer in optimizers:
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0)
        scaler.step(optimizer)
        optimizer.zero_grad()
    scaler.update()
    tensors = [*model.state_dict().values(), *head.parameters(), torch.get_rng_state()]
    print(scaler.get_scale(), hashlib.md5(b"".join(t.detach().numpy().tobytes() for t in tensors)).hexdigest())
print(random.random(), numpy.random.rand())
"""


def against(baseline, candidate):
    with forked_scripts():
        record = make_record(baseline, Path("golden"), Path("baseline.log"), Options())
    return diff(record, candidate, Path(), Options())


def test_watching_changes_no_bit_and_no_graph(script):
    words = script(EVERYTHING)
    alone = subprocess.run(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=True).stdout
    record = make_record(words, Path("golden"), Path("watched.log"), Options(steps=20))
    assert Path("watched.log").read_text() == alone
    assert alone.count("graph \n") == 5
    assert (record.steps, record.compiled, record.roundoff) == (8, True, 2**-11)
    assert {record.step(step)["overflowed"] for step in range(1, 9)} == {True, False}


def test_fsdp2_under_torchrun_in_a_shell_script_which_saves_nothing():
    Path("go.sh").write_text(f"trap 'touch checkpoint' EXIT TERM\n{' '.join(corpus_command(0, 'fsdp clip'))}\n")
    result = against(corpus_command(0, "clip"), ["sh", "go.sh"])
    assert (result["same"], result["candidate"]["ranks"]) == (True, 2)
    assert not Path("checkpoint").exists()


def test_a_compiled_script_with_its_own_hydra_which_saves_nothing(script):
    edits = [
        ("def main():", "import hydra\n@hydra.main(version_base=None)\ndef main(config):"),
        ("lr=0.01", "lr=config.lr"),
        ("# ready", "model = torch.compile(model, backend='aot_eager')"),
        ("\nmain()", f"\ntry: main()\nfinally: open({str(Path('checkpoint').absolute())!r}, 'w')"),
    ]
    result = against(script(PLAIN), [*script(PLAIN, *edits, name="new.py"), "+lr=0.01", "hydra.job.chdir=true"])
    assert result["same"]
    assert "Inside compiled code" in result["notes"][0]
    assert not Path("checkpoint").exists()


def test_accelerate(script):
    prepare = "model, optimizer, loader = Accelerator().prepare(model, optimizer, loader)"
    script(PLAIN, ("# ready", f"from accelerate import Accelerator; {prepare}"), name="new.py")
    assert against(script(PLAIN), [sys.executable, "-m", "accelerate.commands.launch", "--cpu", "new.py"])["same"]


def test_lightning(script):
    fit = """import lightning
    class Module(lightning.LightningModule):
        def training_step(self, batch): return F.cross_entropy(self.net(batch[0]), batch[1])
        def configure_optimizers(self): return optimizer
    module = Module()
    module.net = model
    return lightning.Trainer(logger=False, accumulate_grad_batches=2).fit(module, DataLoader(loader.dataset, 4))"""
    assert against(script(PLAIN), script(PLAIN, ("# ready", fit), name="new.py"))["same"]
    assert not Path("checkpoints").exists()
