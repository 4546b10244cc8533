"""SHIM: the old name of `additions.returns`, which scripts/bench/twins.py still patches."""

import sys

from ringvox.models.pvp.additions import returns

sys.modules[__name__] = returns
