"""Parses `--trust_checkpoint`, which is accepted both bare and with `true` or `false`."""

TRUST = "--trust_checkpoint"

_ANSWERS = {"true": True, "yes": True, "false": False, "no": False}


def take_trust(args: list[str]) -> tuple[bool | None, list[str]]:
    """Split a command line into this option's value (None if absent) and the other words."""
    trusted, others = None, []
    for previous, word in zip(["", *args], args, strict=False):
        name, _, value = word.partition("=")
        if word == TRUST:
            trusted = True
        elif previous == TRUST and word.lower() in _ANSWERS:
            trusted = _ANSWERS[word.lower()]
        elif name == TRUST and value.lower() in _ANSWERS:
            trusted = _ANSWERS[value.lower()]
        else:
            others.append(word)
    return trusted, others
