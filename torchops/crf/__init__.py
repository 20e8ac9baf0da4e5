"""Dense CRFs. Other features import only these names."""

from torchops.crf._inference import infer
from torchops.crf._iterations import checked_iterations
from torchops.crf._labels import logits_from_labels
from torchops.crf._term import Term

__all__ = ["Term", "checked_iterations", "infer", "logits_from_labels"]
