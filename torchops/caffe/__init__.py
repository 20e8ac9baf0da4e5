"""Caffe's layers and whole models as torch modules, without Caffe or protobuf."""

from torchops._public import publish as _publish
from torchops.caffe._binary import load_blob
from torchops.caffe._errors import CaffeError
from torchops.caffe._loss import CaffeLoss
from torchops.caffe._net import CaffeNet, load
from torchops.caffe._op import CaffeOp
from torchops.caffe._registry import register_layer

__all__ = ["CaffeError", "CaffeLoss", "CaffeNet", "CaffeOp", "load", "load_blob", "register_layer"]
_publish(globals())
