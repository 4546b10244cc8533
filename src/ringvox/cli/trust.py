"""`--trust_checkpoint`, which is taken both bare and with `true` or `false`."""

TRUST = "--trust_checkpoint"

_ANSWERS = {"true": True, "yes": True, "false": False, "no": False}


def take_trust(args: list[str]) -> tuple[bool | None, list[str]]:
    """The option's value, or None if it is not given; and the other words."""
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
