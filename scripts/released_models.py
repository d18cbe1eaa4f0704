"""python -m scripts.released_models: record the files of models/ as released, so that upgrading them stops no run."""

import json

from lockstep.experiments.running.fingerprints import RELEASED, code_digest


def digests() -> dict[str, str]:
    return {file.name: code_digest(file.read_bytes()) for file in sorted(RELEASED.parent.glob("*.py"))}


if __name__ == "__main__":
    RELEASED.write_text(json.dumps(digests(), indent=2) + "\n")
