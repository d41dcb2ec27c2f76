"""Recognise unseen classes in unseen domains: `from din_cocoa import learn, predict, evaluate`."""

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import clip_model as clip_model
    import cocoa as cocoa
    import data as data
    import din as din
    import metrics as metrics
    import prototypes as prototypes
elif not Path(__file__).with_name("din.py").exists():
    # An install has those six modules inside the package. A checkout has them one level up.
    __path__.append(str(Path(__file__).parent.parent))

from din_cocoa.classifier.evaluation import evaluate, info
from din_cocoa.classifier.forgetting import forget
from din_cocoa.classifier.inference import Classifier, predict
from din_cocoa.classifier.training import learn, rename, undo

__all__ = ["Classifier", "evaluate", "forget", "info", "learn", "predict", "rename", "undo"]
