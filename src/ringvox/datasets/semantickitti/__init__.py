"""SemanticKITTI, with its segmentation and scene-completion benchmarks."""

from ringvox.datasets.dataset import Dataset
from ringvox.datasets.semantickitti import check, densify, drive, sample
from ringvox.datasets.semantickitti.completion import SemanticKittiCompletionReader
from ringvox.datasets.semantickitti.points import SPLITS, SemanticKittiReader

_READERS = SemanticKittiReader, SemanticKittiCompletionReader
DATASET = Dataset(
    "semantickitti",
    _READERS,
    (*SPLITS,),
    drive.find_sequences,
    check.check,
    densify.densify,
    sample.write,
)
