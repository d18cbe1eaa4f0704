"""lockstep predict: apply a trained model to new inputs.

Usage: lockstep predict run=DIR input=PATH output=FILE.csv [KEY=VALUE ...]
       lockstep predict run=DIR prompt=TEXT [KEY=VALUE ...]

  run=DIR              a run folder, which is only read; one that has not finished gives its newest checkpoint
  input=PATH           an image, a folder of images, a table, a text, a .npy array or, for several, a .npz file
  output=FILE.csv      a row for each input: its prediction, the probabilities and an ensemble's disagreement
  member=K             use only this member of an ensemble
  weights=model        model is the run's result, and best the weights that did best on the validation split
  allow_custom=false   true lets a run import the code that its config names
  allow_changed_code=false   true uses that code although it has been edited since the training
  overwrite=false      true lets output replace a file that this command did not write

A language model continues a prompt, or each line of input=FILE.txt:

  prompt=TEXT          a text, which is printed with its continuation
  tokens=200           how many tokens to add, up to 100,000
  temperature=0.8      divides the logits; 0 takes the likeliest token
  seed=0               the seed of the draws

Example: lockstep predict run=outputs/photos input=new_photos output=predictions.csv
"""

import csv
import re
from pathlib import Path
from typing import Any

from lockstep.core.errors import UserError
from lockstep.experiments import cli
from lockstep.experiments.running.interruption import require_output
from lockstep.experiments.running.resuming import is_same_file
from lockstep.experiments.schema.machine import Accelerator
from lockstep.experiments.using.stored import StoredRun, arguments, check_output

_SAMPLING = {"tokens": 200, "temperature": 0.8, "seed": 0}
_KEYS = ("run", "input", "output", "overwrite", "member", "weights", "allow_custom", "allow_changed_code", "prompt")
_MOST_TOKENS = 100_000
_COLUMN = re.compile(r"prediction(_\d+)?|p_.*|disagreement", re.DOTALL)  # of an output, after its first


def command() -> None:
    given = arguments(__doc__, (*_KEYS, *_SAMPLING))
    run = StoredRun.open(given)
    if run.data_info["task"] == "language":
        _continue(run, given)
    elif unused := [key for key in ("prompt", *_SAMPLING) if key in given]:
        raise UserError(f"{unused[0]} is for a language model, which this run's is not. Give input=PATH.")
    else:
        _answer(run, given)


def _paths(run: StoredRun, given: dict[str, Any]) -> tuple[Path, Path]:
    if not given.get("input") or not given.get("output"):
        raise UserError("predict needs input=PATH and output=FILE.csv.")
    source = Path(given["input"])
    output = Path(given["output"])
    if not source.exists():
        raise UserError(f"There is no {source}. Give an image, a folder of images, a table, a text or an array.")
    if output.suffix.lower() != ".csv" or not output.parent.is_dir() or output.resolve() == source.resolve():
        raise UserError(f"output must be a .csv file other than the input, in a folder that exists, not {output}.")
    is_data = any(is_same_file(str(output), value) for value in run.frozen["data"].values())
    check_output(output, given, lambda: not is_data and _has_predictions(output))
    return source, output


def _has_predictions(file: Path) -> bool:
    with file.open(encoding="utf-8", errors="replace", newline="") as text:
        first, *others = next(csv.reader([text.readline(csv.field_size_limit())]), None) or [""]
    return first == "input" and bool(others) and all(map(_COLUMN.fullmatch, others))


def _answer(run: StoredRun, given: dict[str, Any]) -> None:
    source, output = _paths(run, given)

    from lockstep.core.files import write_csv
    from lockstep.data.unlabelled import read_inputs
    from lockstep.experiments.builders.machine import build_device
    from lockstep.experiments.using.predictor import Predictor, prediction_rows
    from lockstep.report.console import print_messages

    print_messages()
    device = build_device(Accelerator(name="auto"))
    with run.checking_code():
        predictor = Predictor(run, given.get("member")).to(device)
    inputs = read_inputs(source, run.data_info, run.config.train.eval_batch_size)
    write_csv(output, prediction_rows(predictor, run.data_info["classes"], inputs, device))
    print(f"Wrote {output}, with a row for each of {len(inputs.names):,} inputs.")


def _continue(run: StoredRun, given: dict[str, Any]) -> None:
    if ("prompt" in given) == ("input" in given or "output" in given):
        raise UserError("A language model needs either prompt=TEXT, or input=FILE.txt and output=FILE.csv.")
    paths = None if "prompt" in given else _paths(run, given)
    sampling = {key: given.get(key, usual) for key, usual in _SAMPLING.items()}
    for key, value in sampling.items():
        kinds, wanted = ((int, float), "number") if key == "temperature" else ((int,), "whole number")
        if type(value) not in kinds or not 0 <= value < 2**63:
            raise UserError(f"{key} must be a {wanted} from 0 up, not {value!r}.")
    if sampling["tokens"] > _MOST_TOKENS:
        raise UserError(f"tokens={sampling['tokens']} is over the limit of {_MOST_TOKENS:,}. Ask for fewer.")

    from lockstep.core.files import write_csv
    from lockstep.data.unlabelled import lines
    from lockstep.experiments.using.predictor import continuations

    prompts = lines(paths[0]) if paths else [given["prompt"]]
    with run.checking_code():
        texts = continuations(run, given.get("member"), prompts, **sampling)
    if paths:
        write_csv(paths[1], [("input", "prediction"), *zip(prompts, texts, strict=True)])
        print(f"Wrote {paths[1]}, with a row for each of {len(prompts):,} prompts.")
    else:
        print(prompts[0] + texts[0])
        require_output()


if __name__ == "__main__":
    cli.run_on_stored(command)
