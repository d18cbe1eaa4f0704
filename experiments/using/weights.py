"""Putting a stored run's weights into its model."""

import copy
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from lockstep.core.errors import UserError
from lockstep.core.pieces import joined
from lockstep.core.trees import select, under
from lockstep.core.world import ALONE
from lockstep.engines.engine import BY_REPLICA, DELAYED_SCALES, load_model_state
from lockstep.experiments.builders.optimizers import build_optimizer
from lockstep.experiments.using.stored import StoredRun
from lockstep.migration.checkpoints import state_of_bare_weights
from lockstep.modules.tensors import fit_buffers, load_stored_state_dict, named_tensors
from lockstep.optim.scheduled import OPTIMIZER_STATE, ScheduledOptimizer
from lockstep.precision.storage import Packed, unpack
from lockstep.replicas.engine import LocalReplicas, as_one_replica
from lockstep.runs.checkpoints import BEST, Checkpoint, read_entries
from lockstep.training.run import Result, is_scored


def stored_weights(run: StoredRun) -> "StoredWeights":
    """Weights to `load` into a model that has the tensors of their `names`. They are those after their `step`."""
    checkpoint = run.checkpoint
    is_best = run.stem == "best" or (checkpoint and checkpoint.notes["best"] and run.config.train.restores_best)
    return _TrainingState(run, checkpoint) if checkpoint and not is_best else _StateDict(run)


class _StateDict:
    """Weights in the plain model's form: those of a run's end, or the best so far."""

    def __init__(self, run: StoredRun) -> None:
        self._run = run
        if run.checkpoint:
            best = Result.best_of(run.checkpoint)
            self.step = best.step
            self._weights = {name: joined(t) for name, t in best.weights.items() if not name.startswith(BY_REPLICA)}
            state = {name: joined(tensor) for name, tensor in best.state.items()}
            is_kept = best.is_whole
        else:
            summary = run.folder.summary()
            steps = {
                "model": summary.get("result_step", run.step),
                "best": summary.get("best", {}).get("step", run.step),
            }
            self.step = steps[run.stem]
            weights = _read(run.file)
            self._weights = weights if len(run.config.ensemble.members) > 1 else select(weights, None)  # by member
            file = run.folder.weights(f"{run.stem}.state")
            is_kept = file.stem in summary.get("state_files", ()) or run.folder.weights_step(file.stem) == run.step
            state = _read(file) if is_kept else {}
        self.names = set(self._weights)
        if not is_kept:
            last = read_entries(run.folder.path, run.step, partial(is_scored, weights=self.names)) or {}
            state = state_of_bare_weights(run.file, self.step, run.step, last)
        self.scales = state.get(DELAYED_SCALES)  # of delayed FP8, if they are kept with the weights
        self._rest = select(state, (slice(None), 0)) if run.config.layout.used else state

    @torch.no_grad()
    def load(self, member: int, model: nn.Module) -> None:
        try:
            load_stored_state_dict(model, select(self._weights, member))
        except RuntimeError as error:
            cause = str(error).splitlines()[1].strip()
            raise UserError(f"{self._run.file} does not fit the model: {cause}") from error
        rest = select(self._rest, member)
        modules = dict(model.named_modules())
        _assign(model, {name: t for name, t in under("buffers/", rest).items() if name.rpartition(".")[0] in modules})
        load_model_state(model, rest, torch.device("cpu"))


class _TrainingState:
    """The weights that a run would have saved had it ended at a checkpoint."""

    def __init__(self, run: StoredRun, checkpoint: Checkpoint) -> None:
        self._run = run
        self.step = checkpoint.step
        self.scales: Tensor | None = None
        config = run.config
        self._layout = config.layout.built(config.train.accumulate) if config.layout.used else None
        # Only an optimizer of the user's may train on other weights than it scores, as the schedule-free ones do.
        self._asks_optimizer = OPTIMIZER_STATE in checkpoint.tensors and not config.train.ema
        if self._asks_optimizer:
            run.permit("optimizer")
        unused = (BEST,) if self._asks_optimizer else (BEST, "moments/")
        self._state = {name: joined(t) for name, t in checkpoint.tensors.items() if not name.startswith(unused)}
        self.names = {path.partition("/")[0] for path in under("weights/", self._state)}

    @torch.no_grad()
    def load(self, member: int, model: nn.Module) -> None:
        state = select(self._state, member)
        if self._layout:  # whose state has a row for each replica
            rows = [self._scored(select(state, r), model, r) for r in range(self._layout.replicas)]
            replicas = LocalReplicas(self._layout, ALONE)
            tensors = {name: replicas.by_group(name, torch.stack([row[name] for row in rows])) for name in rows[0]}
            state = select(state, 0)
        else:
            tensors = self._scored(state, model)
        self._check_fit(model, tensors)
        _assign(model, tensors)
        load_model_state(model, state, torch.device("cpu"))

    def _scored(self, state: dict[str, Tensor], model: nn.Module, replica: int = 0) -> dict[str, Tensor]:
        tensors = under("buffers/", state) | {name: _weight(state, name) for name in self.names}
        if not self._asks_optimizer:
            return tensors | under("average/", state)
        spare = as_one_replica(copy.deepcopy(model), self._layout, replica) if self._layout else copy.deepcopy(model)
        self._check_fit(spare, tensors)
        _assign(spare, tensors)
        optimizer = ScheduledOptimizer(spare, build_optimizer(self._run.config.optimizer, vendors=False))
        optimizer.load(state)
        return tensors | optimizer.evaluation_weights()

    def _check_fit(self, model: nn.Module, tensors: dict[str, Tensor]) -> None:
        parameters = dict(model.named_parameters())
        modules = dict(model.named_modules())
        misfits = [name for name, own in parameters.items() if name not in tensors or tensors[name].shape != own.shape]
        misfits += [name for name in tensors if name.rpartition(".")[0] not in modules]
        if misfits := misfits or sorted(self.names - parameters.keys()):
            raise UserError(f"{self._run.file} does not fit the model at '{misfits[0]}'. Restore the model's code.")


StoredWeights = _StateDict | _TrainingState


def _read(file: Path) -> dict[str, Tensor]:
    try:
        file.open("rb").close()  # safetensors would call a file that it may not read missing
        return load_file(file)
    except (SafetensorError, FileNotFoundError) as error:
        raise UserError(f"{file} is damaged or lost. Run the training command again, which rewrites it.") from error


def _weight(state: dict[str, Tensor], name: str) -> Tensor:
    packed = under(f"weights/{name}/", state)
    return unpack(Packed(**packed)) if packed else state[f"weights/{name}"]


def _assign(model: nn.Module, tensors: dict[str, Tensor]) -> None:
    """Give a model these parameters and buffers. Sparse buffers are constants, and are left alone."""
    fit_buffers(model, tensors, torch.device("cpu"))
    for name, own in named_tensors(model).items():
        if name in tensors and own.layout == torch.strided:
            own.data = tensors[name].to(own.device, own.dtype, copy=True)
