"""OpenCV 4's DNN module, as a second opinion on a forward pass."""

import pytest
import torch


def opencv_outputs(text, net, given, folder, layers=None):
    """The first tops of the layers named, for `text` with the weights that `net` saves."""
    cv2 = pytest.importorskip("cv2")
    if not hasattr(cv2.dnn, "readNetFromCaffe"):
        pytest.skip("OpenCV 5 reads no Caffe models")
    paths = folder / "peer.prototxt", folder / "peer.caffemodel"
    paths[0].write_text(text)
    net.save_caffemodel(paths[1])
    peer = cv2.dnn.readNetFromCaffe(*map(str, paths))
    for name, tensor in given.items():
        peer.setInput(tensor.contiguous().numpy(), name)
    return {name: torch.tensor(peer.forward(name)) for name in layers or net.output_names}
