"""python -m experiments.export: write a trained model as a file that runs without this project.

Usage: python -m experiments.export run=DIR output=FILE.{pt2,onnx} [KEY=VALUE ...]

  run=DIR              a run folder, which is only read
  output=FILE          .pt2 for torch.export, or .onnx; FILE.json gets the classes and a table's preprocessing
  member=K             export only this member of an ensemble
  weights=model        or best: those that did best on the validation split
  allow_custom=false   true lets a run import the code that its config names

Example: python -m experiments.export run=outputs/vit output=vit.onnx
"""

from importlib.util import find_spec
from pathlib import Path

from lockstep.core.errors import UserError
from lockstep.experiments import cli
from lockstep.experiments.using.stored import StoredRun, arguments


def command() -> None:
    given = arguments(__doc__, ("run", "output", "member", "weights", "allow_custom"))
    run, output = StoredRun.open(given), Path(given.get("output") or "")
    if output.suffix not in (".pt2", ".onnx") or not output.parent.is_dir():
        raise UserError("export needs output=FILE.pt2 or output=FILE.onnx, in a folder that exists.")
    if output.suffix == ".onnx" and not all(map(find_spec, ("onnx", "onnxruntime", "onnxscript"))):
        raise UserError("Exporting to ONNX needs an extra: pip install 'lockstep-lab[onnx]'")

    from lockstep.experiments.using.exporting import description, export
    from lockstep.experiments.using.predictor import Predictor

    error = export(Predictor(run, given.get("member")), run.data_info, output)
    print(f"Wrote {output} and {description(output)}. Its relative error against the original is {error:.1e}.")


if __name__ == "__main__":
    cli.run(command)
