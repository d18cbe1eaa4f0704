"""`quantize` in a user's own loop against fp32: a Llama of width 512, and distilgpt2 with LoRA."""

import json
import os
import tempfile
from pathlib import Path
from unittest import mock

from benchmarks.peers import hf_models
from benchmarks.peers.hf_models import FP32, STEPS
from benchmarks.releases import ROOT, exported
from benchmarks.timing import Contender, Ratio, per_step, python, race, through_onednn

_TARGETS = {"fp8_current": 2.5, "mxfp8": 2.5, "nvfp4": 2}
_RELEASE = "c7866f0"
_PLAIN, _ONEDNN = "plain fp32", "fp32 through oneDNN"
_KERNEL_ON_AVX2 = {"LOCKSTEP_KERNEL": "avx2"}
_TORCH_ON_AVX2 = {"ATEN_CPU_CAPABILITY": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2", "MKL_ENABLE_INSTRUCTIONS": "AVX2"}


def compare(rounds: int) -> list[Ratio]:
    return [*_llama(rounds), *_llama_on_avx2(rounds), *_lora(rounds), *_memory(rounds)]


def _llama(rounds: int) -> list[Ratio]:
    own = {name: per_step(hf_models.llama(name), STEPS) for name in _TARGETS}
    with mock.patch.dict(os.environ, _KERNEL_ON_AVX2):
        held = {f"{name}, AVX2 kernel": per_step(hf_models.llama(name), STEPS) for name in _TARGETS}
    peers = _peers(per_step(hf_models.llama(FP32), STEPS))
    results = race("The Llama, milliseconds for both passes", peers | own | held, rounds, unit=1e3)
    return [
        Ratio.of(f"The Llama in {name}", results, name, peer, target=target if peer == _PLAIN else None)
        for name, target in (_TARGETS | dict.fromkeys(held, 0.8)).items()
        for peer in peers
    ]


def _llama_on_avx2(rounds: int) -> list[Ratio]:
    """As on a CPU that has nothing wider, where plain fp32 loses AVX-512 too."""
    precisions = {_PLAIN: FP32} | {name: name for name in _TARGETS}
    contenders = {
        name: _in_a_process(precision, "seconds", ROOT, **_KERNEL_ON_AVX2, **_TORCH_ON_AVX2)
        for name, precision in precisions.items()
    }
    results = race("The Llama in processes that are held to AVX2, milliseconds", contenders, rounds, unit=1e3)
    return [Ratio.of(f"The Llama in {name}, all on AVX2", results, name, _PLAIN) for name in _TARGETS]


def _lora(rounds: int) -> list[Ratio]:
    plain, own = (per_step(hf_models.distilgpt2_with_lora(name), 2) for name in (FP32, "mxfp8"))
    results = race("distilgpt2 with LoRA, seconds for both passes", _peers(plain) | {"mxfp8": own}, rounds)
    work = "distilgpt2 with LoRA in mxfp8"
    return [Ratio.of(work, results, "mxfp8", _PLAIN, target=2), Ratio.of(work, results, "mxfp8", _ONEDNN)]


def _memory(rounds: int) -> list[Ratio]:
    ratios = []
    with exported(_RELEASE) as release:
        for name in _TARGETS:
            contenders = {"ours": _in_a_process(name, "bytes", ROOT), _RELEASE: _in_a_process(name, "bytes", release)}
            results = race(f"The Llama in {name}, MiB that its steps add at their peak", contenders, rounds, 2**-20)
            ratios.append(Ratio.of(f"The Llama's peak memory in {name}", results, "ours", _RELEASE, target=1))
    return ratios


def _peers(plain: Contender) -> dict[str, Contender]:
    return {_PLAIN: plain, _ONEDNN: through_onednn(plain)}


def _in_a_process(precision: str, figure: str, checkout: Path, **environment: str) -> Contender:
    """One figure of the Llama's step, from a new process that has the Lockstep of `checkout`."""

    def measure() -> float:
        with tempfile.TemporaryDirectory() as folder:
            script = ["-P", hf_models.__file__, precision, "{}/figures.json"]
            python(script, folder, 0, None, PYTHONPATH=str(checkout), **environment)
            return json.loads(Path(folder, "figures.json").read_text())[figure]

    return measure
