"""What is read or built before the jobs start, so that a mistake shows at once and not after hours."""

import hashlib
from collections.abc import Sequence
from typing import Any

from lockstep.core.errors import UserError
from lockstep.core.trees import leaves
from lockstep.experiments.config.conflicts import NO_VALIDATION, check
from lockstep.experiments.running.fingerprints import source_of
from lockstep.experiments.running.resuming import effective
from lockstep.experiments.schema import Config
from lockstep.experiments.schema.base import Target
from lockstep.experiments.schema.data import Described, Spirals, Synthetic

OWN_LOSS = ("custom", "unlabelled")  # the tasks that the user's loss scores
_SAMPLES_AT_ONCE = 256


def check_data_sets(configs: Sequence[Config]) -> None:
    """A data set that is missing stops the sweep before its first job, and not at its hundredth."""
    sources = ("name", "root", "path", "_target_")
    stored = {repr([config.data.model_dump(by_alias=True).get(k) for k in sources]): config for config in configs}
    for config in stored.values():
        if not isinstance(config.data, Spirals | Synthetic | Described):
            from lockstep.experiments.builders.datasets import build_data
            from lockstep.experiments.builders.unused import check_keys_are_used

            data = build_data(config)
            check_keys_are_used(effective(config), data)
            if data.val is None and configs[0].search:
                raise UserError(NO_VALIDATION)


def check_validation(configs: Sequence[Config]) -> None:
    """A choice among these jobs must not be made on the test data."""
    from lockstep.experiments.builders.datasets import build_data

    for config in {source_of(each.plain()): each for each in configs if not each.script.command}.values():
        if build_data(effective(config)).val is None:
            raise UserError(
                "Tuning would fit itself to the test data. Give it a validation split: data.val_fraction=0.1."
            )


def check_before_queueing(configs: Sequence[Config]) -> None:
    """Read each data set and build each model here, so that no job waits for hours only to find a mistake."""
    from lockstep.experiments.builders.datasets import build_data
    from lockstep.experiments.builders.modules import model_spec
    from lockstep.experiments.builders.targets import import_target
    from lockstep.experiments.builders.unused import check_keys_are_used

    configs[0].logger.require()
    for config in {repr((each.data, each.model)): each for each in configs if not each.script.command}.values():
        data = build_data(config)
        check_keys_are_used(config, data)
        check(config, (list(data.input_shape), len(data.classes)))
        model_spec(config, data.info())()
    for group, section in (item for config in configs for item in config if isinstance(item[1], Target)):
        if section.target:
            import_target(group, section)


def what_is_tested(config: Config, with_inputs: bool) -> dict[str, Any]:
    """All that two jobs must share for their test losses to be comparable, each under the words for it."""
    import torch

    from lockstep.core.batch import IGNORED
    from lockstep.experiments.builders.datasets import build_data

    data = build_data(effective(config))
    samples = hashlib.sha256()
    if contents := data.lineage.contents:  # which are the inputs before a training set has standardised them
        tested = data.lineage.samples["test"]
        samples.update((contents.hashes[tested] if with_inputs else tested).tobytes())
    for indices in torch.arange(data.test.size).split(_SAMPLES_AT_ONCE):
        inputs, labels = data.test.take(indices)
        if data.task == "language":  # whose windows may have another length
            inputs, labels = (), labels[labels != IGNORED]
        elif data.target:
            labels = labels.argsort(stable=True)  # which is the same in any units
        for tensor in [labels, *(leaves(inputs) if with_inputs and not contents else ())]:
            samples.update(tensor.double().numpy().tobytes())
    return {
        "their test sets": samples.digest(),
        "their tasks": data.task.replace("binary", "classification"),
        "the units of their targets": data.target,
        "the loss that scores them": (config.objective, config.loss if data.task in OWN_LOSS else None),
    }
