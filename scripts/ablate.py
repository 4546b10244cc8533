"""Run `ringvox ablate`."""

import sys

from ringvox.cli import main

main(["ablate", *sys.argv[1:]])
