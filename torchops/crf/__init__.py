"""Dense CRFs. Other features import only these names."""

from torchops.crf._inference import Term, infer
from torchops.crf._iterations import checked_iterations
from torchops.crf._labels import logits_from_labels

__all__ = ["Term", "checked_iterations", "infer", "logits_from_labels"]
