"""Refusing YAML that would overflow the stack or fill the memory, before anything loads it."""

import yaml

from lockstep.core.errors import UserError

LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
DEEPEST = 32
_MOST_COPIED = 10_000


def check_yaml(text: str | bytes, name: object) -> None:
    """Text that is not valid YAML passes, since its loader has the better message."""
    sizes: dict[str | None, int] = {}  # by anchor, in values
    opened: list[tuple[str | None, int]] = []  # the anchor of each collection, and the values before it
    count = copied = 0
    too_deep = UserError(f"{name} is nested more than {DEEPEST} levels deep, which is the limit. Flatten it.")
    try:
        for event in yaml.parse(text, LOADER):
            if isinstance(event, yaml.CollectionStartEvent):
                opened.append((event.anchor, count))
                sizes[event.anchor] = _MOST_COPIED + 1  # if it contains itself
            elif isinstance(event, yaml.CollectionEndEvent):
                anchor, before = opened.pop()
                sizes[anchor] = count - before
            elif isinstance(event, yaml.AliasEvent):
                copied += sizes.get(event.anchor, 1)
                count += sizes.get(event.anchor, 1)
            count += 1
            if len(opened) > DEEPEST:
                raise too_deep
            if copied > _MOST_COPIED:
                raise UserError(f"The aliases in {name} copy over {_MOST_COPIED:,} values, which is the limit.")
    except yaml.YAMLError as error:
        if "nesting depth" in str(error):  # libyaml's scanner, which runs ahead, has a limit of its own
            raise too_deep from error
