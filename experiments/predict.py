"""python -m experiments.predict: apply a trained model to new inputs.

Usage: python -m experiments.predict run=DIR input=PATH output=FILE.csv [KEY=VALUE ...]

  run=DIR              a run folder, which is only read
  input=PATH           an image, a folder of images, a table, a .npy array or, for several inputs, a .npz file
  output=FILE.csv      gets a row for each input: its prediction, the probabilities and an ensemble's disagreement
  member=K             use only this member of an ensemble
  weights=model        or best: those that did best on the validation split
  allow_custom=false   true lets a run import the code that its config names

Example: python -m experiments.predict run=outputs/photos input=new_photos output=predictions.csv
"""

from pathlib import Path

from lockstep.core.errors import UserError
from lockstep.experiments import cli
from lockstep.experiments.schema.machine import Accelerator
from lockstep.experiments.using.stored import StoredRun, arguments


def command() -> None:
    given = arguments(__doc__, ("run", "input", "output", "member", "weights", "allow_custom"))
    run = StoredRun.open(given)
    if not given.get("input") or not given.get("output"):
        raise UserError("predict needs input=PATH and output=FILE.csv.")
    source, output = Path(given["input"]), Path(given["output"])
    if not source.exists():
        raise UserError(f"There is no {source}. Give an image, a folder of images, a table or a .npy array.")
    if output.suffix.lower() != ".csv" or not output.parent.is_dir() or output.resolve() == source.resolve():
        raise UserError(f"output must be a .csv file other than the input, in a folder that exists, not {output}.")

    from lockstep.data.unlabelled import read_inputs
    from lockstep.experiments.builders.machine import build_device
    from lockstep.experiments.using.predictions import prediction_rows
    from lockstep.experiments.using.predictor import Predictor
    from lockstep.report.console import print_messages
    from lockstep.report.spreadsheet import write_csv

    print_messages()
    device = build_device(Accelerator(name="auto"))
    predictor = Predictor(run, given.get("member")).to(device)
    inputs = read_inputs(source, run.data_info, run.config.train.eval_batch_size)
    write_csv(output, prediction_rows(predictor, run.data_info["classes"], inputs, device))
    print(f"Wrote {output}, with a row for each of {len(inputs.names):,} inputs.")


if __name__ == "__main__":
    cli.run(command)
