"""One part of the GPU benchmarks. It writes a row as soon as it has one, so that a crash loses no other."""

import gc
import itertools
import json
import random
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.gpu import bits
from benchmarks.peers import plain_gpt
from lockstep import Ensemble
from lockstep.core.errors import describe
from lockstep.experiments.builders import build
from lockstep.experiments.builders.machine import build_device
from lockstep.experiments.config.composition import compose, resolved
from lockstep.experiments.config.validation import validate
from lockstep.experiments.schema.machine import Accelerator
from lockstep.precision import matmuls, scaled_mm
from lockstep.precision.accumulators import ADDERS
from lockstep.precision.casts import quantize_operand
from lockstep.precision.recipes import RECIPES

Row = dict[str, Any]
Contenders = Iterator[tuple[str, Callable[[], Row]]]  # the first is what the others' speed is compared with
_VOCABULARY = [chr(code) for code in range(48, 112)]
_DEPTH = 2


class Unavailable(Exception):
    """This machine lacks what a contender needs."""


@dataclass(frozen=True)
class Bench:
    device: torch.device

    @property
    def rehearses(self) -> bool:
        return self.device.type == "cpu"

    def timed(self, step: Callable[[], object], rounds: int = 5, calls: int = 20) -> Row:
        """Milliseconds per call, after three that may compile. The device is waited for only at a round's ends."""
        rounds, calls = (1, 1) if self.rehearses else (rounds, calls)
        for _ in range(3):
            step()
        times = []
        for _ in range(rounds):
            torch.get_device_module(self.device).synchronize()
            start = time.perf_counter()
            for _ in range(calls):
                step()
            torch.get_device_module(self.device).synchronize()
            times.append(1e3 * (time.perf_counter() - start) / calls)
        return {"ms": median(times), "range": [min(times), max(times)]}

    def gpt_sizes(self, width: int) -> plain_gpt.Sizes:
        if self.rehearses:
            return plain_gpt.Sizes(len(_VOCABULARY), width // 32, _DEPTH, heads=2, batch=2, context=8)
        return plain_gpt.Sizes(len(_VOCABULARY), width, _DEPTH, heads=width // 128, batch=16, context=1024)

    def need(self, precision: str) -> None:
        casts = RECIPES[precision].forward
        assert isinstance(casts, tuple)
        if obstacle := matmuls.obstacle(casts, self.device, torch.bfloat16):
            raise Unavailable(obstacle)

    def our_gpt(self, width: int, precision: str, compile: bool = True, fast: bool = False) -> Row:
        """The command's step with its batches, and without logging, whose readings cost FP8 a further pass."""
        sizes = self.gpt_sizes(width)
        overrides = (
            f"model=gpt model.width={sizes.width} model.depth={sizes.depth} model.heads={sizes.heads} data=text "
            f"data.context={sizes.context} data.train_tokens=100000000 train.batch_size={sizes.batch} "
            f"optimizer=adamw optimizer.lr={plain_gpt.RATE} train.clip_norm=1 precision={precision} "
            f"accelerator={self.device.type} train.compile={compile and not self.rehearses}"
        )
        if precision in RECIPES:
            self.need(precision)
            overrides += " precision.backend=torch precision.exclude=[head]"
        if fast:
            overrides += f" precision.accumulator={self._own_accumulator('h100_fast')}"
        with tempfile.TemporaryDirectory() as folder:
            text = Path(folder, "text.txt")
            text.write_text("".join(random.Random(0).choices(_VOCABULARY, k=200_000)))
            paths = [f"data.path={text}", f"data.root={folder}"]
            training = build([validate(resolved(compose([*overrides.split(), *paths])))])
            steps = itertools.count(1)

            def step() -> None:
                number = next(steps)
                training.engine.step(training.loader.batch(number), number)

            row = self.timed(step)
        if training.engine.diverged_at().any():
            raise RuntimeError("The training diverged.")
        return row

    def plain_gpt(self, width: int, torchao: bool = False) -> Row:
        if torchao:
            self.need("fp8_current")
        try:
            step = plain_gpt.stepper(self.gpt_sizes(width), self.device, torchao, compile=not self.rehearses)
        except ImportError as error:
            raise Unavailable(f"{error}: pip install torchao") from error
        return self.timed(step)

    def fp8(self, width: int) -> Contenders:
        yield "bf16", partial(self.our_gpt, width, "bf16")
        yield "fp8_current", partial(self.our_gpt, width, "fp8_current")
        yield "torchao's tensorwise FP8, with fast accumulation", partial(self.plain_gpt, width, torchao=True)
        yield "fp8", partial(self.our_gpt, width, "fp8")

    def fast(self, width: int) -> Contenders:
        for name in ("fp8_current", "fp8_rowwise"):
            yield name, partial(self.our_gpt, width, name)
            yield f"{name} with fast accumulation", partial(self.our_gpt, width, name, fast=True)

    def _own_accumulator(self, name: str) -> str:
        adder = ADDERS[name]
        if not (adder and adder.is_that_of(self.device)):
            raise Unavailable(f"this device's accumulator is not {name}")
        return name

    def bits(self) -> Contenders:
        """A rehearsal compares the emulation with itself."""
        size = 16 if self.rehearses else 2048
        for name, adder in ADDERS.items():
            if adder and (self.rehearses or adder.is_that_of(self.device)):
                chip = partial(_emulating, name) if self.rehearses else torch._scaled_mm
                for case in bits.cases(name):
                    yield f"{name}, {case}", partial(bits.compare, chip, name, case, size, self.device)

    def step(self) -> Contenders:
        yield "a plain loop, compiled", partial(self.plain_gpt, 512)
        yield "ours, compiled", partial(self.our_gpt, 512, "bf16")
        yield "ours, eager", partial(self.our_gpt, 512, "bf16", compile=False)

    def emulation(self) -> Contenders:
        size = 128 if self.rehearses else 4096
        left, right = torch.randn(2, size, size, device=self.device)
        yield "a bf16 matmul", partial(self.timed, partial(torch.mm, left.bfloat16(), right.bfloat16().T))
        for name in ("fp8_current", "fp8_rowwise", "fp8_blockwise", "mxfp8"):
            yield name, partial(self._matmuls, name, left, right)

    def _matmuls(self, name: str, left: torch.Tensor, right: torch.Tensor) -> Row:
        """Both get the same quantised operands. The real one's time includes packing them into 8 bits, eagerly."""
        self.need(name)
        casts = RECIPES[name].forward
        assert isinstance(casts, tuple)
        operands = quantize_operand(left, casts[0]), quantize_operand(right, casts[1]), casts, torch.bfloat16
        real, emulated = partial(matmuls.scaled_mm, *operands), partial(matmuls.emulated, *operands)
        errors = {
            "real_from_emulated": _distance(real(), emulated()),
            "emulated_from_fp32": _distance(emulated(), left @ right.T),
        }
        return self.timed(real) | {"emulated_ms": self.timed(emulated)["ms"]} | errors

    def members(self) -> Contenders:
        count = 4 if self.rehearses else 1024
        batch = torch.randn(100, 2, device=self.device), torch.randint(2, (100,), device=self.device)
        yield f"a loop over {count:,} MLPs", partial(self._in_turn, count, batch)
        yield "one Ensemble, eager", partial(self._ensemble, count, batch, False)
        yield "one Ensemble, compiled", partial(self._ensemble, count, batch, not self.rehearses)

    def _mlp(self) -> nn.Module:
        return nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 2)).to(self.device)

    def _in_turn(self, count: int, batch: tuple[torch.Tensor, torch.Tensor]) -> Row:
        models = [self._mlp() for _ in range(count)]
        optimizers = [_sgd(model) for model in models]

        def step() -> None:
            for model, optimizer in zip(models, optimizers, strict=True):
                optimizer.zero_grad()
                _loss(model, batch).backward()
                optimizer.step()

        return self.timed(step, calls=2)

    def _ensemble(self, count: int, batch: tuple[torch.Tensor, torch.Tensor], compile: bool) -> Row:
        ensemble = Ensemble(self._mlp, _loss, _sgd, seeds=range(count), compile=compile)
        return self.timed(partial(ensemble.step, batch), calls=200)


def _emulating(accumulator: str, *operands: torch.Tensor, out_dtype: torch.dtype, use_fast_accum: bool) -> torch.Tensor:
    return scaled_mm(*operands, accumulator=accumulator, out_dtype=out_dtype)


def _loss(model: nn.Module, batch: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
    return F.cross_entropy(model(batch[0]), batch[1])


def _sgd(model: nn.Module, _member: int = 0) -> torch.optim.Optimizer:
    return torch.optim.SGD(model.parameters(), lr=0.2)


def _distance(actual: torch.Tensor, expected: torch.Tensor) -> float:
    return float((actual.float() - expected.float()).norm() / expected.float().norm())


def measure(contenders: Contenders) -> Iterator[Row]:
    """`speedup` is the first contender's time over this one's."""
    first = None
    for number, (name, contender) in enumerate(contenders):
        try:
            row: Row = {"status": "passed"} | contender()
            first = row.get("ms") if number == 0 else first
            row |= {"speedup": first / row["ms"]} if first else {}
        except Unavailable as reason:
            row = {"status": "skipped", "reason": str(reason)}
        except Exception as error:
            traceback.print_exc()
            row = {"status": "failed", "reason": describe(error)}
        yield {"name": name} | row
        torch.compiler.reset()
        gc.collect()
        torch.cuda.empty_cache()


def main(part: str, device: str, report: str) -> None:
    bench = Bench(build_device(Accelerator(name="cpu" if device == "cpu" else "auto")))
    name, *width = part.split("-")
    with Path(report).open("w") as file:
        for row in measure(getattr(bench, name)(*map(int, width))):
            print(json.dumps(row), file=file, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
