"""Runs every command and program of the manual, compares what they print with what the page shows, and follows links.

A page's blocks run in order in an empty folder, with noise in place of MNIST, CIFAR-10 and Shakespeare. `bash` blocks
share their variables and stop at the first command that fails. `python` blocks share one session, in which a `pycon`
block is a doctest. A block whose first line is a comment such as `# my_net.py` is written to that file. A block inside
an HTML comment runs too, unseen.

A `text` block is an excerpt of what the last block printed, in which `...` stands for lines or for part of one.
Spacing, absolute paths, dates, times and sizes are free. Integers must be equal, percentages within 2 points, and other
numbers within 10%, one unit of the last digit or 1e-4.

Options follow the language, where a rendered page does not show them, as in ```bash exit=1 short="train.epochs=1".

    exit=1           The block's exit status, or several with commas.
    short="K=V ..."  Overrides for each command that trains. The output's words are compared, and not its numbers.
    needs="a GPU"    The block cannot run here. Its syntax is checked, and its configs are composed and validated.
    slurm            The page needs the test cluster.
    file=NAME        The block is this file, in a language that has no comments.
    tolerance=0.3    For a `text` block: three times the usual room, for integers too. `any` frees all numbers.
    close            For a `text` block: its verdict is close, and may be `undecided` on another CPU.
    unchecked="why"  The block is neither a command nor an output.

`python -m tests.manual PAGE ...` prints what each block gives; with `--full`, unshortened and on the real data sets.
"""

import re
from contextlib import closing

import pytest

from scripts.python_reference import MODULES, python_reference
from tests.manual.blocks import read_blocks
from tests.manual.outputs import first_missing_line
from tests.manual.reader import ROOT, Reader, install_tools, write_stand_in_data

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
NOT_RUN = ("architecture.md", "performance.md", "reference.md")


@pytest.fixture(scope="module")
def variables(tmp_path_factory):
    data_root = tmp_path_factory.mktemp("data-root")
    write_stand_in_data(data_root)
    return install_tools(tmp_path_factory.mktemp("tools")) | {"LOCKSTEP_DATA": str(data_root)}


def follow(page, folder, variables):
    with closing(Reader(folder, variables)) as reader:
        for block in read_blocks(page):
            reader.follow(block)


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if page.name not in NOT_RUN], ids=lambda page: str(page.relative_to(ROOT))
)
def test_a_page_does_what_it_shows(page, tmp_path, variables, request):
    if any(block.slurm for block in read_blocks(page)):
        request.getfixturevalue("cluster")
    follow(page, tmp_path, variables)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("```bash\npython -c 'raise SystemExit(3)'\ntrue\n```", "exit status 3"),
        ("```bash exit=2\ntrue\n```", "exit status 0"),
        ("```python\nx = 1\n```\n```python\nprint(x)\n```\n```text\n2\n```", "not in its place"),
        ("```python\n1 / 0\n```", "ZeroDivisionError"),
        ("```bash needs=GPU\nlockstep train -m seed=0,1 optimizer.lr=fast\n```", "optimizer.lr"),
        ("```bash needs=GPU\nnvidia-smi\n```\n```text\nH100\n```", "no block that ran"),
        ("```pycon\n>>> 1 + 1\n3\n```", "Expected"),
        ("```yaml\nseed: 1\n```", "name the file"),
    ],
)
def test_a_wrong_page_fails(text, complaint, tmp_path, variables):
    (tmp_path / "page.md").write_text(text)
    with pytest.raises(Exception, match=complaint):
        follow(tmp_path / "page.md", tmp_path, variables)


@pytest.mark.parametrize(
    ("shown", "agrees"),
    [
        ("step 20:  loss 0.52, accuracy 96.1%", True),
        ("fp8 on cpu\n...\nFinished, 9 samples/s, in /home/you/run", True),
        ("step 20: ... accuracy 97.0%", True),
        ("step 20: loss 0.60, accuracy 97.0%", False),
        ("step 20: loss 0.50, accuracy 94.0%", False),
        ("step 21: loss 0.50, accuracy 97.0%", False),
        ("fp4 on cpu", False),
        ("fp8 on cpu\nFinished, ...", False),
        ("Finished, ...\n...\nfp8 on cpu", False),
    ],
)
def test_an_excerpt_may_differ_only_as_machines_do(shown, agrees):
    printed = "fp8 on cpu\n\nstep 20: loss 0.50, accuracy 97.0%\nFinished, 1,200 samples/s, in /tmp/a/run\n"
    assert (first_missing_line(shown, printed) is None) == agrees


def test_a_close_verdict_may_be_undecided_but_not_the_opposite():
    assert first_missing_line("fp4 worse", "fp4 undecided", close=True) is None
    assert first_missing_line("fp4 worse", "fp4 undecided")
    assert first_missing_line("fp4 worse", "fp4 same", close=True)


def test_the_python_reference_is_current_and_whole():
    assert (ROOT / "docs/python.md").read_text() == python_reference(), "run make docs"
    packages = [
        file for file in ROOT.glob("lockstep/**/__init__.py") if re.search(r"__all__ = \[\s*\"", file.read_text())
    ]
    assert {".".join(file.parent.relative_to(ROOT).parts) for file in packages} == set(MODULES)


@pytest.mark.parametrize("page", ["reference.md", "python.md"])
def test_a_generated_page_has_no_empty_heading_and_no_fragment(page):
    text = (ROOT / "docs" / page).read_text()
    assert re.findall(r"^(#+ .*)\n+(?=#|\Z)", text, re.MULTILINE) == []
    entries = re.findall(r"^\| (`.*`|\[`.*\)) \| (.*) \|$", text, re.MULTILINE)
    entries += re.findall(r"^- (`\S+`): (.*)", text, re.MULTILINE)
    assert len(entries) > 100
    # A fragment makes sense only after its key, as "of a token" or "blocks" do.
    fragment = re.compile(r"\S*$|(of|for|from|in|on|that|and|or|is|per|after|as in)\b", re.IGNORECASE)
    assert [f"{key}: {meaning}" for key, meaning in entries if fragment.match(meaning)] == []


def test_the_reference_has_every_command():
    reference = (ROOT / "docs/reference.md").read_text()
    commands = {file.stem for file in ROOT.glob("experiments/*.py") if '== "__main__"' in file.read_text()}
    assert set(re.findall(r"^## The (\w+) command", reference, re.MULTILINE)) == commands


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text().partition("## Manual")[2]
    assert [page.name for page in PAGES[1:] if f"]({page.relative_to(ROOT)})" not in readme] == []


def test_every_link_leads_somewhere():
    def anchors(page):
        titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {"", *(re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles)}

    broken = []
    for page in PAGES:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {file}#{anchor}")
    assert broken == []
