"""lockstep export: write a trained model as a file that runs without this project.

Usage: lockstep export run=DIR output=FILE.{pt2,onnx} [KEY=VALUE ...]

  run=DIR              a run folder, which is only read; one that has not finished gives its newest checkpoint
  output=FILE          .pt2 for torch.export, or .onnx; FILE.json gets the classes and a table's preprocessing
  output=FOLDER        a new folder that transformers' from_pretrained loads, for model=hf
  member=K             export only this member of an ensemble
  weights=model        model is the run's result, and best the weights that did best on the validation split
  allow_custom=false   true lets a run import the code that its config names
  allow_changed_code=false   true uses that code although it has been edited since the training
  overwrite=false      true lets output replace a file that this command did not write

Example: lockstep export run=outputs/vit output=vit.onnx
"""

from importlib.util import find_spec
from pathlib import Path

from lockstep.core.errors import UserError
from lockstep.core.files import file_digest
from lockstep.experiments import cli
from lockstep.experiments.using.stored import StoredRun, arguments, check_output, json_object


def command() -> None:
    given = arguments(
        __doc__, ("run", "output", "overwrite", "member", "weights", "allow_custom", "allow_changed_code")
    )
    run = StoredRun.open(given)
    output = Path(given.get("output") or "")
    is_hf = run.frozen["model"].get("library") == "transformers"
    is_file = output.suffix in (".pt2", ".onnx")
    if not (is_file or (is_hf and not output.exists())) or not output.parent.is_dir():
        choices = "output=NEW_FOLDER, " * is_hf + "output=FILE.pt2 or output=FILE.onnx"
        raise UserError(f"export needs {choices}, in a folder that exists.")
    if output.suffix == ".onnx" and not all(map(find_spec, ("onnx", "onnxruntime", "onnxscript"))):
        raise UserError("Exporting to ONNX needs an extra: pip install 'lockstep-lab[onnx]'")

    from lockstep.experiments.using.exporting import description, export, save_pretrained
    from lockstep.experiments.using.predictor import Predictor

    def is_as_exported() -> bool:
        described = json_object(description(output))
        is_edited = output.is_file() and described.get("sha256") not in (None, file_digest(output))
        return {"input_shape", "classes", "white"} <= described.keys() and not is_edited

    for file in (output, description(output), Path(f"{output}.data")) if is_file else ():
        check_output(file, given, is_as_exported)
    with run.checking_code():
        predictor = Predictor(run, given.get("member"))
    if is_file:
        error = export(predictor, run.data_info, output)
        print(f"Wrote {output} and {description(output)}. Its relative error against the original is {error:.1e}.")
    else:
        print(f"Wrote {output}, which {save_pretrained(run, predictor, output)}.from_pretrained loads.")


if __name__ == "__main__":
    cli.run_on_stored(command)
