"""Why a script's scores may show less than they seem to. Our own trainer leaves no room for these doubts."""

from collections.abc import Sequence

from lockstep.experiments.config.script_words import placeholders
from lockstep.experiments.running.outcome import Outcome
from lockstep.experiments.schema import Config


def doubt_about_seeds(*sides: Sequence[Outcome]) -> str | None:
    """Each side has the outcomes of one setting."""
    script = sides[0][0].summary.get("script")
    if not script or any(len({outcome.value for outcome in side}) > 1 for side in sides):
        return None
    return (
        f"Every seed gives the same score, so this is one sample: '{script['line']}'. "
        "Check that this is the score, that it has enough digits, and that the script uses its seed."
    )


def doubt_about_digits(outcomes: Sequence[Outcome], margin: float) -> str | None:
    """A score may be printed without its trailing zeros, so the finest of them counts."""
    if "script" not in outcomes[0].summary:
        return None
    resolution = min(outcome.summary["script"]["resolution"] for outcome in outcomes)
    if resolution <= margin * max(abs(outcome.value or 0) for outcome in outcomes):
        return None
    return (
        f"The score is printed to the nearest {resolution:g}, which could hide a gap. "
        "Print more digits, or raise verdict.margin."
    )


def may_save_to_one_place(job: Config) -> bool:
    return bool(job.script.command) and "output_dir" not in placeholders(str(job.script.command))
