"""`sensitivity`: which matmuls a low precision hurts most, and a plan that spares them."""

import glob
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from lockstep.core.containers import copied, moved
from lockstep.core.errors import UserError
from lockstep.modules.modes import frozen_modules, start_training
from lockstep.modules.tensors import is_lazy, preserved
from lockstep.parity.damage import Measurement, measure
from lockstep.precision import Recipe
from lockstep.precision.coverage import LayerPass
from lockstep.precision.recipes import PASSES
from lockstep.report.sensitivity_page import save_sensitivity
from lockstep.tasks.objective import total_and_count


@dataclass(frozen=True)
class Layer:
    name: str
    damage: float
    passes: dict[str, float]
    flops: float
    spared: list[str]
    grouped: bool


@dataclass(frozen=True)
class Plan:
    """What `sensitivity` found.

    Attributes:
        layers: The worst first. Each has its `name`, its `damage`, that of each matmul in `passes`, its share of the
            `flops`, and the matmuls that are `spared`. It is `grouped` if it was measured together with others.
        coverage: The share of the FLOPs that stays quantised.
        damage_removed: The share of the damage that lies in the spared matmuls.
        arguments: For `quantize`, which then does exactly what was planned.
    """

    layers: list[Layer]
    coverage: float
    damage_removed: float
    arguments: dict[str, Any]

    def save(self, folder: str | PathLike[str]) -> Path:
        """Write the plan into a folder, as `sensitivity.json` and as a page.

        Args:
            folder: A new or empty one, or one that holds an earlier plan.

        Returns:
            The page's path.
        """
        return save_sensitivity(Path(folder), self.plain())

    def plain(self) -> dict[str, Any]:
        precision = self.arguments["precision"]
        named = {"precision": precision if isinstance(precision, str) else "custom"}
        outcome = {"coverage": self.coverage, "damage_removed": self.damage_removed}
        return {"layers": list(map(asdict, self.layers)), "plan": self.arguments | named | outcome}


def sensitivity(
    model: nn.Module,
    objective: Callable[[nn.Module, Any], Any],
    batches: Iterable[Any],
    precision: str | Recipe,
    *,
    share: float = 0.6,
    max_batches: int = 4,
    groups: int = 24,
    **options: Any,
) -> Plan:
    """Rank a model's matmuls by the damage that a low precision does to its gradient, and plan which to spare.

    The model runs in training mode, and is left as it was. A batch takes about `2 * groups` passes forward and back,
    however deep the model is.

    Args:
        model: Any module, not quantised, and not yet wrapped in DDP or FSDP2.
        objective: A function from the model and a batch to the loss. It may also give the pair of a sum and a count,
            or a dict with a `loss`.
        batches: Any iterable. Their tensors are moved to the model's device. They are read one at a time, so a
            generator may train the model between two of them.
        precision: A name or a `Recipe`, as for `quantize`.
        share: The share of the FLOPs of weight matmuls and convolutions that the plan keeps in the low precision.
        max_batches: How many of the batches are used.
        groups: A model with more layers than this is measured in so many groups of layers.
        **options: Further arguments for `quantize`, such as `exclude`. The plan's rules take the place of `rules`.

    Returns:
        A plan. Its `layers` are ranked, the worst first, and each has a `name`, a `damage`, that of each matmul in
        `passes`, its share of the `flops`, and the matmuls that are `spared`. Its `coverage` is the share of the FLOPs
        that stays quantised, and `arguments` are those for `quantize`. `save(folder)` writes it there, with a page.

    Example:
        >>> model = nn.Sequential(nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 32))
        >>> plan = sensitivity(model, lambda model, x: F.mse_loss(model(x), x), [torch.randn(16, 32)], "nvfp4")
        >>> model = quantize(model, **plan.arguments)
    """
    if not isinstance(model, nn.Module) or not callable(objective):
        raise UserError("sensitivity takes an nn.Module, and then an objective: a function of it and of a batch.")
    if is_lazy(model) or not any(weight.requires_grad for weight in model.parameters()):
        raise UserError("The model has no parameter to train. Unfreeze some or, if it has lazy layers, call it once.")
    if isinstance(batches, Mapping | Tensor):
        raise UserError(f"batches is one {type(batches).__name__}, and must list several. For one, give [batch].")
    if not (isinstance(share, int | float) and 0 <= share <= 1):
        raise UserError(f"share is one of the FLOPs, from 0 to 1, not {share!r}.")
    if not all(isinstance(count, int) and count > 0 for count in (max_batches, groups)):
        raise UserError(f"max_batches and groups are whole numbers from 1, not {max_batches!r} and {groups!r}.")
    if options.get("rules"):
        raise UserError("The plan is made of rules, and takes none. To leave layers out, give exclude.")

    def loss(batch: Any) -> Tensor:
        return total_and_count(objective(model, copied(batch)))[0]

    arguments = {"precision": precision, **options}
    measurements = []
    for number, batch in enumerate(itertools.islice(batches, max_batches), 1):
        with preserved(model):
            start_training(model, frozen_modules(model))
            own = moved(batch, next(model.parameters()).device)
            measurements.append(measure(model, partial(loss, own), arguments, groups, seed=number))
        check_share(measurements, share)
    if not measurements:
        raise UserError("There is nothing to measure. Give at least one batch.")
    return make_plan(measurements, arguments, share)


def check_share(measurements: Sequence[Measurement], share: float) -> None:
    if (converted := sum(_mean([each.flops for each in measurements]).values())) < share - 1e-9:
        raise UserError(
            f"Only {converted:.1%} of the FLOPs are converted, and a share of {share} asks for more. "
            "Lower it (in a command, sensitivity.share), or convert more: see include and convolutions."
        )


def make_plan(measurements: Sequence[Measurement], arguments: Mapping[str, Any], share: float) -> Plan:
    """`arguments` are those for `quantize` with which the measurements were taken."""
    damage = _mean([each.damage for each in measurements])
    flops = _mean([each.flops for each in measurements])
    chosen = spared(damage, flops, share)
    layers = [
        Layer(
            name,
            damage=sum(damage.get((name, which), 0.0) for which in PASSES),
            passes={which: damage.get((name, which), 0.0) for which in PASSES},
            flops=sum(flops.get((name, which), 0.0) for which in PASSES),
            spared=[which for which in PASSES if (name, which) in chosen],
            grouped=any(name in each.grouped for each in measurements),
        )
        for name in dict.fromkeys(name for name, _ in flops)
    ]
    high = measurements[0].high
    rules = [{"layers": glob.escape(of.name), "precision": high, "passes": of.spared} for of in layers if of.spared]
    return Plan(
        sorted(layers, key=lambda layer: -layer.damage),
        coverage=round(sum(own for matmul, own in flops.items() if matmul not in chosen), 10),
        damage_removed=sum(damage[matmul] for matmul in chosen) / (sum(damage.values()) or 1),
        arguments={**arguments, "rules": rules},
    )


def _mean(by_batch: Sequence[Mapping[LayerPass, float]]) -> dict[LayerPass, float]:
    matmuls = dict.fromkeys(itertools.chain(*by_batch))
    return {matmul: sum(own.get(matmul, 0.0) for own in by_batch) / len(by_batch) for matmul in matmuls}


def spared(damage: Mapping[LayerPass, float], flops: Mapping[LayerPass, float], share: float) -> list[LayerPass]:
    """Choose the matmuls to leave unquantised, by their damage for each FLOP, so that `share` of the FLOPs remain."""
    chosen = []
    left = sum(flops.values())
    for matmul in sorted(damage, key=lambda matmul: -damage[matmul] / flops[matmul]):
        if damage[matmul] > 0 and left - flops[matmul] >= share - 1e-9:
            chosen.append(matmul)
            left -= flops[matmul]
    return chosen
