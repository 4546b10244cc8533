"""Run `ringvox dashboard`."""

import sys

from ringvox.cli import main

main(["dashboard", *sys.argv[1:]])
