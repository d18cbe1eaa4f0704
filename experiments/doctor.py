"""lockstep doctor: list what this machine can run, and what to do about the rest.

Usage: lockstep doctor [data.root=DIR]

It lists devices, back ends, extras and data sets. It downloads nothing, and changes only the native kernel's cache.
"""

import os
import platform
import shutil
from collections.abc import Iterator
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import lockstep
from lockstep.experiments import cli
from lockstep.experiments.using.stored import arguments

EXTRAS = {
    "deepspeed": ("launcher=deepspeed", ["deepspeed"]),
    "hf": ("model=hf and tokenizers", ["transformers"]),
    "onnx": ("export to ONNX", ["onnx", "onnxruntime", "onnxscript"]),
    "search": ("search=optuna", ["optuna"]),
    "slurm": ("launcher=slurm", ["submitit"]),
    "te": ("precision.backend=te", ["transformer-engine"]),
    "tensorboard": ("logger=tensorboard", ["tensorboard"]),
    "timm": ("model=timm", ["timm"]),
    "wandb": ("logger=wandb", ["wandb"]),
    "bench": ("make bench", ["jax", "lightning", "timm", "torchao"]),
    "dev": ("make test and make lint", ["import-linter", "mypy", "pytest", "ruff"]),
}
_VENDORS_PAGE = "see docs/vendors.md"


class Capability(NamedTuple):
    name: str
    found: str | None
    remedy: str = ""


def command() -> None:
    root = arguments(__doc__, ["data.root"]).get("data.root")

    import torch

    from lockstep.experiments.builders.datasets import data_root

    root = data_root(root and str(root))
    print(f"Lockstep {lockstep.__version__}, Python {platform.python_version()}, torch {torch.__version__}")
    sections = {"Devices": _devices(), "Back ends": _back_ends(), "Extras": _extras(), "Data sets": _data_sets(root)}
    for title, capabilities in sections.items():
        print(f"\n{title}")
        for name, found, remedy in capabilities:
            print(f"  {name:<18} {'ok' if found else 'missing':<8} {found or remedy}")


def _devices() -> Iterator[Capability]:
    import torch

    yield Capability(
        "cpu", f"{platform.machine()}, {os.cpu_count()} cores, of which torch uses {torch.get_num_threads()}"
    )
    gpus = map(torch.cuda.get_device_properties, range(torch.cuda.device_count() if torch.cuda.is_available() else 0))
    yield Capability(
        "cuda",
        "; ".join(
            f"{gpu.name}, {gpu.total_memory / 2**30:.0f} GiB, capability {gpu.major}.{gpu.minor}" for gpu in gpus
        ),
        "torch sees no GPU: check the driver with nvidia-smi, and CUDA_VISIBLE_DEVICES"
        if torch.backends.cuda.is_built()
        else "this torch was built without CUDA: install another from pytorch.org",
    )
    yield Capability("mps", "Apple GPU" if torch.backends.mps.is_available() else None, "needs macOS on Apple silicon")
    npus = npu.device_count() if (npu := getattr(torch, "npu", None)) and npu.is_available() else 0
    yield Capability(
        "npu", f"{npus} Ascend" if npus else None, f"needs an Ascend chip, CANN and torch-npu; {_VENDORS_PAGE}"
    )
    yield Capability(
        "ipu", None, f"is looked for when a run starts, by PopTorch under accelerator.python; {_VENDORS_PAGE}"
    )


def _back_ends() -> Iterator[Capability]:
    import torch.distributed as dist

    from lockstep.engines.compiling import missing_build_tool
    from lockstep.native.build import REFERENCE, choose, requested

    missing = missing_build_tool()
    yield Capability(
        "compiler", None if missing else "for torch.compile", f"install {missing}, or set train.compile=false"
    )
    kernel = choose(requested())
    found = None if kernel.path == REFERENCE else f"{kernel}, for 8 and 4 bits on the CPU"
    yield Capability(
        "kernel", found, f"8 and 4 bits are slower without it: {kernel.obstacle or 'unset LOCKSTEP_KERNEL'}"
    )
    for name, ranks in (("gloo", "CPUs"), ("nccl", "NVIDIA GPUs")):
        built = dist.is_available() and getattr(dist, f"is_{name}_available")()
        yield Capability(name, f"for ranks on {ranks}" if built else None, f"install a build of torch that has {name}")
    yield Capability("SLURM", shutil.which("sbatch"), "sbatch is not on the PATH: run launcher=slurm from a login node")
    vendors = {
        "TransformerEngine": ("transformer_engine", "pip install --no-build-isolation 'lockstep-lab[te]'"),
        "apex": ("apex", "NVIDIA's is not on PyPI: build it from source"),
        "MS-AMP": ("msamp", "not on PyPI: build it in its own environment, for accelerator.python"),
        "PopTorch": ("poptorch", "not on PyPI: the Poplar SDK has it, for accelerator.python"),
    }
    for name, (module, remedy) in vendors.items():
        yield Capability(name, "installed" if find_spec(module) else None, f"{remedy}; {_VENDORS_PAGE}")


def _extras() -> Iterator[Capability]:
    for extra, (purpose, packages) in EXTRAS.items():
        try:
            found = ", ".join(f"{package} {metadata.version(package)}" for package in packages)
        except metadata.PackageNotFoundError:
            found = None
        yield Capability(extra, found, f"for {purpose}: pip install 'lockstep-lab[{extra}]'")


def _data_sets(root: Path) -> Iterator[Capability]:
    from lockstep.data import published

    for name in ("spirals", "digits", "synthetic"):
        yield Capability(name, "needs no download")
    for name, place in published.locations(root).items():
        yield Capability(
            name, str(place) if place else None, f"the first run downloads it to {root}; offline, see docs/data.md"
        )


if __name__ == "__main__":
    cli.run_on_stored(command)
