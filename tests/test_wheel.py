import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from ringvox.cli.recipes import recipe_names


def test_away_from_the_checkout_help_lists_the_recipes_without_importing_torch(tmp_path):
    builders = pytest.importorskip("hatchling.builders.wheel")
    (wheel,) = builders.WheelBuilder(str(Path(__file__).parents[1])).build(
        directory=str(tmp_path), versions=["standard"]
    )
    zipfile.ZipFile(wheel).extractall(tmp_path)
    program = (
        "import sys; from ringvox.cli import main; main(['--help']); print('torch' in sys.modules)"
    )
    # Without site-packages, there is only the wheel to import.
    printed = subprocess.check_output(
        [sys.executable, "-S", "-c", program], cwd=tmp_path, text=True
    )
    assert printed.split()[-1 - len(recipe_names()) :] == [*recipe_names(), "False"]
