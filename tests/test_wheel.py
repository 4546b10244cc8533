"""The wheel that is built from the checkout."""

import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from ringvox.recipes import recipe_names

CHECKOUT = Path(__file__).parents[1]
HELP = "import sys; from ringvox.cli import main; main(['--help']); print('torch' in sys.modules)"


def test_the_wheel_s_help_lists_the_recipes_without_importing_torch(tmp_path):
    builders = pytest.importorskip("hatchling.builders.wheel")
    builder = builders.WheelBuilder(str(CHECKOUT))
    (wheel,) = builder.build(directory=str(tmp_path), versions=["standard"])
    zipfile.ZipFile(wheel).extractall(tmp_path)
    # -S leaves out site-packages, so the unpacked wheel is all that can be imported.
    printed = subprocess.check_output([sys.executable, "-S", "-c", HELP], cwd=tmp_path, text=True)
    *recipes, imported_torch = printed.partition("recipes:")[2].split()
    assert recipes == recipe_names()
    assert imported_torch == "False"

    copy = "from ringvox.cli import main; main(['example', 'mine'])"
    subprocess.run([sys.executable, "-S", "-c", copy], cwd=tmp_path, check=True)
    for name in ("study.yaml", "bottleneck_block.py", "slurm.sbatch", "ablations/pvp.yaml"):
        assert (tmp_path / "mine" / name).is_file()
