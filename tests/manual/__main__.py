"""Follow pages of the manual, print what each block gives, and go on after a block that fails."""

import argparse
import tempfile
import time
from contextlib import closing
from pathlib import Path

from tests.manual.blocks import read_blocks
from tests.manual.reader import Reader, install_tools, write_stand_in_data

parser = argparse.ArgumentParser("python -m tests.manual", description=__doc__)
parser.add_argument("pages", nargs="+", type=Path)
parser.add_argument("--full", action="store_true", help="use the real data sets, and ignore `short`")
parser.add_argument("--quiet", action="store_true", help="print only times and failures")
arguments = parser.parse_args()

scratch = Path(tempfile.mkdtemp(prefix="manual-"))
failures = 0
variables = install_tools(Path(tempfile.mkdtemp(prefix="tools-", dir=scratch)))
if not arguments.full:
    write_stand_in_data(scratch / "data-root")
    variables["LOCKSTEP_DATA"] = str(scratch / "data-root")
for page in arguments.pages:
    folder = tempfile.mkdtemp(prefix=f"{page.stem}-", dir=scratch)
    print(f"# {page}, in {folder}")
    with closing(Reader(folder, variables, shorten=not arguments.full)) as reader:
        for block in read_blocks(page):
            start = time.monotonic()
            try:
                printed = reader.follow(block)
            except Exception as error:
                failures += 1
                print(f"## FAILED {block.place}: {str(error).removeprefix(f'{block.place}: ')}", flush=True)
                continue
            if printed is not None:
                print(f"## {block.place}, {time.monotonic() - start:.1f} s", flush=True)
                print("" if arguments.quiet else printed, end="", flush=True)
raise SystemExit(f"{failures} blocks failed." if failures else 0)
