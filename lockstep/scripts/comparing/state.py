"""Comparing what lasts from step to step: initial weights, hyperparameters, updates, buffers, and the ranks' copies."""

import math
from collections.abc import Callable, Container, Iterator

import numpy as np

from lockstep.core.errors import some
from lockstep.scripts.comparing.findings import SIDES, Finding, by, distance, norm, relative, times
from lockstep.scripts.comparing.noise import Noise
from lockstep.scripts.comparing.pairing import Pairing
from lockstep.scripts.inside.matching import is_used, layer_of
from lockstep.scripts.inside.store import Document
from lockstep.scripts.record import Array, Record

# Settings that change an update in any optimizer that has them. Others, such as `fused`, are judged by the update.
_HYPERPARAMETERS = (
    *("lr", "weight_decay", "betas", "momentum", "eps", "dampening", "nesterov", "amsgrad", "maximize"),
    *("alpha", "rho", "centered", "lr_decay"),
)
_DECAY = ("decoupled_weight_decay",)  # which tells AdamW from Adam
_IMPLEMENTATION = ("foreach", "fused", "capturable", "differentiable", "initial_lr")
_ELEMENTWISE = ("SGD", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "RMSprop", "Adagrad", "Adadelta")
_UPDATE_TOLERANCE = 3e-4  # fp32 has 1 - beta2 to only four digits
_MOST_UPDATE_NOISE = 0.05
_NO_LIMIT = 1e4  # a script that clips to such a norm only wants to log it


def initial_weights(pairing: Pairing) -> Iterator[Finding]:
    ours, theirs = (step["parameters"] for step in pairing.at(1))
    yield from _unpaired(pairing)
    for key, entry in ours.items():
        if (other := theirs.get(pairing.parameters.get(key))) and is_used(entry):
            label = pairing.label(key)
            if entry["size"] != other["size"]:
                yield Finding(
                    1, "weights", key, f"{label} has the shape {other['shape']}, and the baseline's {entry['shape']}."
                )
                continue
            error = distance(pairing.records[0].array(entry["sketch"]), pairing.records[1].array(other["sketch"]))
            sentence = (
                f"{label} starts from other values. Look at its initialisation, at the seed, and at the order in which "
                "the layers are built. If the difference is meant, load the same weights on both sides."
            )
            if is_transposed := entry["shape"] != other["shape"] and sorted(entry["shape"]) == sorted(other["shape"]):
                sentence = (
                    f"{label} has its axes in another order. Compare two scripts that lay their weights out alike."
                )
            tolerance = 1e-5 + 2 * max(entry["roundoff"], other["roundoff"])
            yield Finding(1, "weights", key, sentence, error, tolerance, undecided=is_transposed)


def _unpaired(pairing: Pairing) -> Iterator[Finding]:
    paired = (pairing.parameters.keys(), set(pairing.parameters.values()))
    sizes: tuple[dict[str, int], ...] = ({}, {})
    for number in pairing.steps:
        for side, step in enumerate(pairing.at(number)):
            for key, update in step["updates"].items():
                if "gradient" in update and key not in paired[side]:
                    sizes[side][key] = step["parameters"][key]["size"]
    names = [some((pairing.label(key, side) for key in sizes[side]), 3) for side in (0, 1)]
    if sizes[0] and sum(sizes[0].values()) == sum(sizes[1].values()):
        sentence = (
            f"The baseline trains {names[0]}, and the candidate as many weights in other shapes: {names[1]}. Those "
            "cannot be paired, so compare two scripts that divide their weights alike."
        )
        yield Finding(1, "weights", next(iter(sizes[0])), sentence, undecided=True)
    for side in (0, 1):
        if sizes[side]:
            sentence = (
                f"Only the {SIDES[side]} trains {names[side]}. The {SIDES[1 - side]} has no such parameter, or has "
                "tied it to another."
            )
            yield Finding(1, "weights", next(iter(sizes[side])), sentence)


def hyperparameters(pairing: Pairing, step: int) -> Iterator[Finding]:
    differing: dict[str, list[str]] = {}
    stepped = _groups(pairing, step)
    for key, (ours, theirs) in stepped.items():
        decays = any(ours["settings"].get("weight_decay", ()))
        for difference in _other_settings(ours, theirs, (*_HYPERPARAMETERS, *(_DECAY if decays else ()))):
            differing.setdefault(difference, []).append(key)
    for difference, keys in differing.items():
        whose = "every parameter" if len(keys) == len(stepped) else some(map(pairing.label, keys), 3)
        hint = " Look at the schedule, and at when it is stepped." if difference.startswith("lr ") and step > 1 else ""
        yield Finding(step, "hyperparameter", keys[0], f"{difference}, for {whose}.{hint}")


def schedules(pairing: Pairing) -> Iterator[Finding]:
    """Rates that are bound to part later. A scheduler with other settings and another pace may well be the same."""
    pairs = (pair for step in pairing.steps for pair in _groups(pairing, step).values())
    if any(any(_other_settings(ours, theirs, ["lr"])) for ours, theirs in pairs):  # they have parted already
        return
    paces: dict[str, Finding] = {}
    settings: dict[str, Finding] = {}
    for step in pairing.steps[1:]:
        for key, (group, other) in _groups(pairing, step).items():
            for kind, ours in group["schedulers"].items():
                theirs = other["schedulers"].get(kind, ours)
                subject = f"The learning rates agree so far, but will not: {kind}'s"
                if ours["steps"] != theirs["steps"]:
                    counts = f"count of steps is {theirs['steps']} in the candidate and {ours['steps']} in the baseline"
                    paces.setdefault(kind, Finding(step, "hyperparameter", key, f"{subject} {counts}."))
                for difference in _other_settings(ours, theirs, ours["settings"]):
                    settings.setdefault(kind, Finding(1, "hyperparameter", key, f"{subject} {difference}."))
    yield from (finding for kind, finding in (settings | paces).items() if (kind in settings) != (kind in paces))


def idle_schedulers(pairing: Pairing) -> Iterator[Finding]:
    """A scheduler that one side lacks. It may set its rates in another way, but only a rate that moves shows that."""
    first, last = _groups(pairing, 1), _groups(pairing, pairing.steps[-1])
    for key, groups in first.items():
        if key not in last or last[key][0]["settings"].get("lr") != groups[0]["settings"].get("lr"):
            continue
        for side in (0, 1):
            if alone := sorted(groups[side]["schedulers"].keys() - groups[1 - side]["schedulers"].keys()):
                sentence = (
                    f"All else agrees, but only the {SIDES[side]} has a {alone[0]}, which has not changed the rate "
                    f"yet. If the {SIDES[1 - side]} sets the same rates in another way, raise steps= until they change."
                )
                yield Finding(pairing.steps[-1], "hyperparameter", key, sentence, undecided=True)
                return


def idle_clipping(pairing: Pairing) -> Iterator[Finding]:
    """Clipping that one side lacks. It may clip in another way, but only a gradient over the limit shows that."""
    clips = [[clip for step in pairing.steps for clip in pairing.at(step)[side]["clips"]] for side in (0, 1)]
    limits = [[clip for clip in own if 0 < clip["max_norm"] < _NO_LIMIT] for own in clips]
    for side in (0, 1):
        is_reached = any(clip["max_norm"] < clip["norm"] < math.inf for clip in limits[side])
        if limits[side] and not (limits[1 - side] or is_reached):
            sentence = (
                f"All else agrees, but only the {SIDES[side]} calls clip_grad_norm_, with a limit of "
                f"{limits[side][0]['max_norm']:g} that no gradient has reached yet. If the {SIDES[1 - side]} clips in "
                "another way, lower the limit on both sides."
            )
            yield Finding(1, "hyperparameter", next(iter(pairing.at(1)[0]["updates"]), "/"), sentence, undecided=True)


def _groups(pairing: Pairing, step: int) -> dict[str, list[Document]]:
    """The two parameter groups of each parameter that both sides stepped with a gradient."""
    return {
        key: [side["groups"][own["group"]] for side, own in zip(pairing.at(step), both, strict=True)]
        for key, *both in _updates(pairing, step)
        if all("gradient" in update for update in both)
    }


def _other_settings(ours: Document, theirs: Document, names: Container[str]) -> Iterator[str]:
    for name, values in ours["settings"].items():
        others = theirs["settings"].get(name, values)
        if name in names and not (len(values) == len(others) and np.allclose(values, others, rtol=1e-6, atol=0)):
            shown = [", ".join(f"{value:.8g}" for value in own) for own in (others, values)]
            yield f"{name} is {shown[0]} in the candidate and {shown[1]} in the baseline"


def _updates(pairing: Pairing, step: int) -> Iterator[tuple[str, Document, Document]]:
    """Each pair of parameters that either side stepped, with an empty update where one did not."""
    ours, theirs = (own["updates"] for own in pairing.at(step))
    for key in dict.fromkeys([*ours, *pairing.parameters]):
        if key in pairing.parameters and (key in ours or pairing.parameters[key] in theirs):
            yield key, ours.get(key, {}), theirs.get(pairing.parameters[key], {})


def updates(pairing: Pairing, step: int, gradient_error: Callable[[int, str], float]) -> Iterator[Finding]:
    documents = pairing.at(step)
    for key, *both in _updates(pairing, step):
        keys, label = (key, pairing.parameters[key]), pairing.label(key)
        if any(update.get("overflowed") for update in both):
            continue
        if not all("after" in update for update in both):
            for side in (0, 1):
                if "gradient" in both[1 - side] and "after" not in both[side]:
                    is_held = documents[side]["parameters"].get(keys[side], {}).get("optimized")
                    why = "Its optimizer did not step" if is_held else "No optimizer holds it"
                    yield Finding(step, "update", key, f"{label} was not updated in the {SIDES[side]}. {why}.")
            continue
        entries = [document["parameters"][own] for document, own in zip(documents, keys, strict=True)]
        if entries[0]["size"] != entries[1]["size"]:
            continue
        groups = [document["groups"][update["group"]] for document, update in zip(documents, both, strict=True)]
        (before, after), (their_before, their_after) = (
            (record.array(update["before"]), record.array(update["after"]))
            for record, update in zip(pairing.records, both, strict=True)
        )
        ours, theirs = after - before, their_after - their_before
        tolerance = _UPDATE_TOLERANCE
        is_given = any(update.get("given") for update in both)
        if not is_given:
            alike = _with_equal_gradients(pairing, step, key)
            ours, theirs, after, tolerance = ours[alike], theirs[alike], after[alike], 0.01
        if any("muon" in group["optimizer"].lower() for group in groups):  # it iterates in bf16
            tolerance += _MOST_UPDATE_NOISE
        elif not all(group["optimizer"] in _ELEMENTWISE for group in groups) and len(ours) < entries[0]["size"]:
            tolerance += min(10 * gradient_error(step, key), _MOST_UPDATE_NOISE)
        # Storing the weights rounds the update. If one side stores them more coarsely, that may not swallow it.
        finer, coarser = sorted(entry["roundoff"] for entry in entries)
        rounding = 8 + 3 * relative(norm(after), max(norm(ours), norm(theirs)))
        tolerance += max(finer * rounding, min(coarser * rounding, _MOST_UPDATE_NOISE))
        error = distance(ours, theirs)
        sentence = _about_update(label, ours, theirs, groups, finer < coarser) if error > tolerance else ""
        yield Finding(step, "update", key, sentence, error, tolerance)


def _with_equal_gradients(pairing: Pairing, step: int, key: str) -> np.ndarray:
    """The elements whose gradients have agreed so far. Adam makes a whole update out of a rounding error."""
    alike = np.ones(len(pairing.records[0].array(pairing.at(step)[0]["updates"][key]["before"])), bool)
    for number in range(1, step + 1):
        ours, theirs = pairing.at(number)
        both = ours["updates"].get(key, {}), theirs["updates"].get(pairing.parameters[key], {})
        if all("gradient" in update and not update["overflowed"] for update in both):
            a, b = (record.array(update["gradient"]) for record, update in zip(pairing.records, both, strict=True))
            alike &= np.isclose(a, b, rtol=1e-3, atol=0)
    return alike


def _about_update(label: str, ours: Array, theirs: Array, groups: list[Document], other_type: bool) -> str:
    error, factor = distance(ours, theirs), relative(float(ours @ theirs), float(ours @ ours))
    if not (ours.any() and theirs.any()):
        sentence = f"{label} was not updated in the {SIDES[int(ours.any())]}."
    elif 0 < abs(factor) < math.inf and distance(ours * factor, theirs) < 0.1 * error:
        sentence = f"The update of {label} is {times(factor)} the baseline's, from the same gradient."
    else:
        sentence = f"The update of {label} differs {by(error)}, from the same gradient."
    if other_type:
        return f"{sentence} One side keeps it in fewer bits, which round small updates away."
    if groups[0]["optimizer"] != groups[1]["optimizer"]:
        return (
            f"{sentence} The candidate's optimizer is {groups[1]['optimizer']}, and the baseline's "
            f"{groups[0]['optimizer']}."
        )
    if difference := next(_other_settings(groups[0], groups[1], groups[0]["settings"].keys() - _IMPLEMENTATION), None):
        return f"{sentence} {difference}."
    return f"{sentence} The optimizers have the same settings, so look at their state: is one made anew, or not loaded?"


def changes_after(pairing: Pairing, step: int) -> Iterator[Finding]:
    """What the script did to weights between this step and the next, as in clipping or averaging them."""
    if step + 1 not in pairing.steps:
        return
    following = pairing.at(step + 1)
    for key, partner in pairing.parameters.items():
        keys = (key, partner)
        entries = [document["parameters"].get(own) for document, own in zip(following, keys, strict=True)]
        if not all(entries) or entries[0]["size"] != entries[1]["size"]:
            continue
        now = [document["updates"].get(own, {}) for document, own in zip(pairing.at(step), keys, strict=True)]
        then = [document["updates"].get(own, {}) for document, own in zip(following, keys, strict=True)]
        if all("settled" in update for update in now) and all("before" in update for update in then):
            if all(a["settled"] == b["before"] for a, b in zip(now, then, strict=True)):
                continue
            values = [record.array(update["before"]) for record, update in zip(pairing.records, then, strict=True)]
            moves = [
                own - record.array(update["settled"])
                for own, record, update in zip(values, pairing.records, now, strict=True)
            ]
            error = distance(moves[0], moves[1], least_size=norm(values[0]))
        elif not any(entry["optimized"] for entry in entries) and _changes(pairing, "parameters", key, partner):
            ours, theirs = (record.array(own["sketch"]) for record, own in zip(pairing.records, entries, strict=True))
            error = distance(ours, theirs)
        else:
            continue
        sentence = (
            f"The script changes {pairing.label(key)} outside the optimizer, and the two sides then differ {by(error)}."
        )
        yield Finding(step, "update", key, sentence, error, 16 * max(entry["roundoff"] for entry in entries), True)


def buffers(pairing: Pairing, step: int, noise: Noise) -> Iterator[Finding]:
    """Only those that change. A constant, such as a mask, may be written in any way that gives the same gradients."""
    documents = pairing.at(step)
    for keys in pairing.buffers.items():
        if not all(own in document["buffers"] for document, own in zip(documents, keys, strict=True)):
            continue
        if len(pairing.steps) > 1 and not _changes(pairing, "buffers", *keys):
            continue

        def error_of(ours: Record, theirs: Record, number: int, key: str, partner: str) -> float:
            """A running mean may be zero in theory, so the running variance beside it gives its scale."""
            own, other = (record.step(number, pairing.rank)["buffers"] for record in (ours, theirs))
            if key not in own or partner not in other:
                return 0.0
            variance = own.get(key.removesuffix("mean") + "var")
            least = 0.1 * norm(np.sqrt(np.abs(ours.array(variance["sketch"])))) if variance else 0.0
            return distance(ours.array(own[key]["sketch"]), theirs.array(other[partner]["sketch"]), least)

        probed, own = pairing.records[noise.side], keys[noise.side]
        allowance = noise.allowance(lambda rerun, number: error_of(probed, rerun, number, own, own), pairing.steps)  # noqa: B023
        error = error_of(*pairing.records, step, *keys)
        layers = [document["modules"].get(layer_of(own), {}) for document, own in zip(documents, keys, strict=True)]
        momenta = [layer.get("settings", {}).get("momentum") for layer in layers]
        why = (
            f" Its momentum is {momenta[1]}, and the baseline's {momenta[0]}."
            if momenta[0] != momenta[1]
            else (" Does one side run the model once more in train() mode, to evaluate it or to recompute it?")
        )
        sentence = f"The buffer {pairing.label(keys[0])} differs {by(error)}.{why}"
        yield Finding(step, "buffer", keys[0], sentence, error, max(2e-5, 2 * pairing.roundoff) + allowance, True)


def changing(record: Record, kind: str, steps: range, rank: int = 0) -> set[str]:
    """The keys of the `parameters` or `buffers` that are not the same in all steps."""
    first = record.step(1, rank)[kind]
    entries = (entry for number in steps for entry in record.step(number, rank)[kind].items())
    return {key for key, entry in entries if key in first and entry["sketch"] != first[key]["sketch"]}


def _changes(pairing: Pairing, kind: str, *keys: str) -> bool:
    return any(
        len({record.step(number, pairing.rank)[kind].get(key, {}).get("sketch") for number in pairing.steps}) > 1
        for record, key in zip(pairing.records, keys, strict=True)
    )


def apart(record: Record, step: int, section: str, field: str) -> dict[str, float]:
    """The tensors in which some rank differs from the first, and how much."""
    first = record.step(step)[section]
    errors: dict[str, float] = {}
    for rank in range(1, record.ranks):
        for key, entry in record.step(step, rank)[section].items():
            ours, theirs = first.get(key, {}).get(field), entry.get(field)
            if ours != theirs and entry.get("optimized", True) and not entry.get("overflowed"):
                error = distance(record.array(ours), record.array(theirs)) if ours and theirs else math.inf
                errors[key] = max(errors.get(key, 0.0), error)
    return {key: error for key, error in errors.items() if error > 1e-5}


_RANKS = {
    "weights": ("parameters", "sketch", "start from different values of {}. Nothing has broadcast the first rank's"),
    "gradient": (
        "updates",
        "sketch",
        "have different gradients of {}, so those are not averaged. Is the DDP wrapper bypassed, or no_sync() left on",
    ),
    "update": ("updates", "after", "have drifted apart in {}, although their gradients agree"),
}


def ranks(pairing: Pairing, step: int, stage: str) -> Iterator[Finding]:
    """Tensors that the ranks of one side share, and those of the other do not."""
    section, field, what = _RANKS[stage]
    errors = [apart(record, step, section, field) for record in pairing.records]
    for side in (1, 0):
        differing = {
            keys[0]: errors[side][keys[side]]
            for keys in pairing.parameters.items()
            if keys[side] in errors[side] and keys[1 - side] not in errors[1 - side]
        }
        if differing:
            names = some(map(pairing.label, differing), 2)
            sentence = f"The {SIDES[side]}'s ranks {what.format(names)}{'?' if stage == 'gradient' else '.'}"
            yield Finding(step, "ranks", next(iter(differing)), sentence, next(iter(differing.values())), 1e-5)
