"""Writing a run of model=hf as a folder that transformers loads."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from lockstep.core.errors import UserError
from lockstep.core.hub import quiet
from lockstep.data.vocabulary import load_tokenizer
from lockstep.experiments.using.predictor import Predictor
from lockstep.experiments.using.stored import StoredRun


def save_pretrained(run: StoredRun, predictor: Predictor, output: Path) -> str:
    """Write the model and, if the run has one, its tokenizer. Return the name of the model's class."""
    if len(predictor.members) > 1:
        raise UserError("A folder for transformers holds one model, and this run is an ensemble. Add member=K.")
    if predictor.target:
        raise UserError("This model's output is a standardised value, which transformers would not convert. Use .pt2.")
    model: Any = predictor.members[0]
    model.config.use_cache = model.can_generate()
    if model.can_generate():
        model.generation_config.use_cache = True
    try:
        with TemporaryDirectory(dir=output.parent, prefix=".export-") as scratch, quiet():
            model.save_pretrained(Path(scratch, "model"))
            if tokenizer := (run.data_info["vocabulary"] or {}).get("tokenizer"):
                load_tokenizer(tokenizer).save_pretrained(Path(scratch, "model"))
            Path(scratch, "model").replace(output)
    except OSError as fault:
        raise UserError(f"Cannot write {output}: {fault.strerror}. Choose another output.") from fault
    return type(model).__name__
