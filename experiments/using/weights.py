"""Putting a stored run's weights into its model."""

import logging

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from lockstep.core.errors import UserError
from lockstep.core.trees import select, under
from lockstep.engines.engine import MODEL_STATE, load_model_state
from lockstep.experiments.using.stored import StoredRun
from lockstep.modules.tensors import fit_buffers, load_stored_state_dict
from lockstep.runs.checkpoints import read_entries

log = logging.getLogger("lockstep.weights")


class StoredWeights:
    def __init__(self, run: StoredRun) -> None:
        self._file = run.file
        try:
            weights = load_file(run.file)
        except SafetensorError as error:
            raise UserError(
                f"{run.file} is damaged. Delete it and summary.json, and run the training command again."
            ) from error
        self.state_dict = weights if len(run.config.ensemble.members) > 1 else select(weights, None)  # by member
        self._rest = self._from_the_checkpoint(run)

    def _from_the_checkpoint(self, run: StoredRun) -> dict[str, Tensor]:
        """What no `state_dict` holds: attributes that training has changed, and buffers that are not persistent."""

        def wanted(name: str) -> bool:
            return name == MODEL_STATE or (
                name.startswith("buffers/") and name.partition("/")[2] not in self.state_dict
            )

        summary = run.folder.summary()
        rest = read_entries(run.folder.path, summary.get("steps", 0), wanted) or {}
        if run.file.stem == "model" and "test" in summary:
            return select(rest, (slice(None), 0)) if run.config.layout.used else rest
        if MODEL_STATE in rest:
            log.warning(f"{run.file} lacks the attributes that training has changed, so they have their first values.")
        return {}

    @torch.no_grad()
    def load(self, member: int, model: nn.Module) -> None:
        try:
            load_stored_state_dict(model, select(self.state_dict, member))
        except RuntimeError as error:
            raise UserError(f"{self._file} does not fit the model: {str(error).splitlines()[1].strip()}") from error
        rest, device = select(self._rest, member), torch.device("cpu")
        modules = dict(model.named_modules())
        buffers = {name: t for name, t in under("buffers/", rest).items() if name.rpartition(".")[0] in modules}
        fit_buffers(model, buffers, device)
        for name, buffer in model.named_buffers():
            if name in buffers and buffer.layout == torch.strided:
                buffer.data = buffers[name].clone()
        load_model_state(model, rest, device)
