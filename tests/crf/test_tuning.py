import math
import pickle

import pytest
import torch
import torch.nn.functional as F
from sklearn import metrics
from torch.testing import assert_close

import torchops
from torchops.crf import _search

pytestmark = pytest.mark.unemulated


def scene(shape=(36, 40), classes=3, channels=3, batch=1, device="cpu"):
    """Blobs of one colour each, with logits that are coarse and noisy."""
    mode = "bilinear" if len(shape) == 2 else "trilinear"
    count = max(classes, 2)
    labels = F.interpolate(torch.randn(batch, count, *[4] * len(shape)), shape, mode=mode).argmax(1)
    image = (60 + 40 * labels[:, None] + 4 * torch.randn(batch, channels, *shape)).byte()
    coarse = F.interpolate(
        F.one_hot(labels, count).movedim(-1, 1).float(), scale_factor=0.25, mode="area"
    )
    logits = 3 * F.interpolate(coarse, shape, mode=mode) + 0.5 * torch.randn(batch, count, *shape)
    logits = logits.diff(dim=1) if classes == 1 else logits
    return logits.to(device), image.to(device), labels.to(device)


def tune(examples, **options):
    return torchops.tune_dense_crf(examples, **{"progress": False, "iterations": 3} | options)


def labels_of(scores):
    return (scores[:, 0] > 0).long() if scores.shape[1] == 1 else scores.argmax(1)


def accuracy(scores, labels):
    return (labels_of(scores) == labels).float().mean().item()


ORACLES = {
    "miou": lambda true, found: metrics.jaccard_score(true, found, average="macro"),
    "dice": lambda true, found: metrics.f1_score(true, found, labels=[1, 2], average="macro"),
    "accuracy": metrics.accuracy_score,
}


@pytest.mark.parametrize("metric", ORACLES)
def test_the_scores_are_those_of_the_returned_crf(device, metric):
    examples = [scene(device=device), scene((20, 24), batch=2, device=device)]
    examples[0][2][:, :9] = 255
    copies = [[tensor.clone() for tensor in example] for example in examples]
    crf, score, baseline = tune(examples, metric=metric, ignore_index=255)
    assert_close(examples, copies, rtol=0, atol=0)
    true = torch.cat([labels.flatten() for _, _, labels in examples]).cpu()
    for function, expected in ((crf, score), (lambda logits, image: logits, baseline)):
        found = torch.cat(
            [labels_of(function(*example[:2])).flatten() for example in examples]
        ).cpu()
        assert ORACLES[metric](true[true != 255], found[true != 255]) == pytest.approx(expected)
    assert score > baseline + 0.05


@pytest.mark.parametrize(
    "options",
    [{"classes": 1, "channels": 1}, {"shape": (8, 16, 16), "channels": 1}, {"classes": 4}],
    ids=str,
)
def test_the_gain_carries_over_to_new_examples(device, options):
    crf = pickle.loads(pickle.dumps(tune([scene(**options, device=device) for _ in range(2)]).crf))
    logits, image, labels = scene(**options, device=device)
    assert 1 - accuracy(crf(logits, image), labels) < (1 - accuracy(logits, labels)) / 3


def test_the_units_of_the_image_and_of_the_logits_do_not_matter():
    logits, image, labels = scene((24, 24))
    deviations = torch.tensor([0.2, 3.0, 50.0]).view(3, 1, 1)
    plain = tune([(logits, image, labels)])
    for scale, shift in ((1 / 255, 0), (1 / deviations, -0.4), (16, -1024)):
        other = tune([(logits * 8, image.float() * scale + shift, labels)])
        assert other.score == pytest.approx(plain.score, abs=0.005)
        assert_close(
            other.crf.sigma_color,
            plain.crf.sigma_color * torch.as_tensor(scale).flatten(),
            rtol=1e-4,
            atol=0,
        )
        assert_close(other.crf.weight, plain.crf.weight * 8)


def test_a_rare_class_is_not_worn_away():
    def example():
        labels = F.interpolate(torch.randn(1, 1, 8, 8), 64, mode="bicubic")[:, 0] > 0.6
        image = labels[:, None] + 0.7 * torch.randn(1, 1, 64, 64)
        return (image - 0.5) / 0.49 - 1.1, image, labels  # the true log-odds, point by point

    crf, (logits, image, labels) = tune([example(), example()], metric="dice").crf, example()
    assert crf.compatibility[1, 1] > crf.compatibility[0, 0]
    assert metrics.f1_score(labels.flatten(), labels_of(crf(logits, image)).flatten()) > 0.85


def test_the_crf_keeps_the_spacing():
    logits, image, labels = scene((8, 12, 12), channels=1)
    crf, score, _ = tune([(logits, image, labels)], spacing=(25, 10, 10), metric="accuracy")
    assert crf.smooth_sigma >= 5
    assert_close(crf(logits, image), crf(logits, image, spacing=(25, 10, 10)))
    assert accuracy(crf(logits, image), labels) == pytest.approx(score)
    assert "spacing=(25, 10, 10)" in repr(crf)


@pytest.mark.parametrize("kind", ["right already", "labels of noise", "errors of noise"])
def test_where_nothing_helps_it_says_so_and_changes_no_label(kind):
    image, labels = torch.rand(1, 1, 30, 30), torch.randint(2, (1, 30, 30))
    logits = {"right already": 2.0 * labels - 1, "labels of noise": torch.randn(1, 30, 30)}
    logits = logits.get(kind, 2.0 * labels - 1 + 2 * torch.randn(1, 30, 30))[:, None]
    with pytest.warns(UserWarning, match="does not help"):
        crf, score, baseline = tune([(logits, image, labels)], metric="accuracy")
    assert score == baseline == pytest.approx(accuracy(logits, labels))
    assert_close(crf(logits, image), logits)


@pytest.mark.parametrize("seed", range(3))
def test_one_label_everywhere_is_no_gain(seed):
    torch.manual_seed(seed)
    noise = torch.randn(1, 1, 24, 24), torch.rand(1, 3, 24, 24), torch.randint(2, (1, 24, 24))
    with pytest.warns(UserWarning, match="does not help"):
        assert tune([noise], metric="dice").score < 0.6


def stripes(classes):
    labels = (torch.arange(48) // 16).expand(1, 48, 48)
    logits = 2.0 * F.one_hot(labels, classes).movedim(-1, 1) + torch.randn(1, classes, 48, 48)
    return logits, 60.0 * labels[:, None] + 5 * torch.randn(1, 3, 48, 48), labels


def test_a_stray_point_of_an_absent_class_hides_no_gain():
    logits, image, labels = stripes(4)
    logits[:, 3] = -5
    logits[0, 3, 10, 10] = 4
    assert tune([(logits, image, labels)]).score > 0.99


def test_an_ignored_class_is_not_in_the_mean():
    logits, image, labels = stripes(3)
    _, score, baseline = tune([(logits, image, labels)], ignore_index=0)
    true, found = labels[labels > 0], labels_of(logits)[labels > 0]
    assert baseline == pytest.approx(
        metrics.jaccard_score(true, found, labels=[1, 2], average="macro")
    )
    assert score > 0.99


def test_a_gain_on_one_small_object_counts():
    distances = torch.hypot(*torch.meshgrid([torch.arange(128) - 60.5] * 2, indexing="ij"))[None]
    labels = distances < 5
    logits = torch.where(distances < 7, 1.4 * labels - 0.7 + torch.randn(1, 128, 128), -4)
    image = 100.0 * labels + 3 * torch.randn(1, 128, 128)
    assert tune([(logits[None], image[None], labels)], metric="dice").score > 0.97


def test_logits_may_forbid_with_the_least_float():
    logits, image, labels = stripes(3)
    logits[..., :30, :] = torch.finfo().min * (1 - F.one_hot(labels, 3).movedim(-1, 1)[..., :30, :])
    assert tune([(logits, image, labels)]).score > 0.99


def test_what_is_tuned_in_inference_mode_can_be_trained():
    logits, image, labels = stripes(3)
    with torch.inference_mode():
        crf = tune([(logits, image, labels)]).crf
    before = crf.weight.item()
    crf(logits, image).square().mean().backward()
    torch.optim.SGD(crf.parameters(), 0.1).step()
    assert crf.weight.item() < before


def test_a_function_as_the_metric():
    def negated_errors(found, true):
        assert found.shape == true.shape
        return -(found != true).sum()

    examples = [scene((20, 24)), scene((16, 16))]
    crf, score, baseline = tune(examples, metric=negated_errors)
    assert score == sum(negated_errors(labels_of(crf(x, i)), y) for x, i, y in examples) / 2
    assert baseline == sum(negated_errors(labels_of(x), y) for x, _, y in examples) / 2 < score
    with pytest.raises(ValueError, match="metric gave NaN"):
        tune(examples, metric=lambda found, true: math.nan)


def test_it_repeats_shows_its_progress_and_draws_nothing(capsys):
    examples = [scene((20, 20))]
    state = torch.get_rng_state()
    quiet = tune(examples)
    assert capsys.readouterr() == ("", "")
    shown = tune(iter(examples), progress=True)
    assert torch.equal(torch.get_rng_state(), state)
    assert_close(shown.crf.state_dict(), quiet.crf.state_dict(), rtol=0, atol=0)
    updates = capsys.readouterr().err.split("\r")
    assert len(updates) > 10
    assert updates[-1].endswith(f"miou {shown.score:.4f}, and {shown.baseline:.4f} with no CRF\n")


def test_a_kernel_is_built_once_for_several_weights(monkeypatch):
    counts = {"guided_kernels": 0, "infer": 0}

    def counting(name, function):
        def call(*arguments):
            counts[name] += name == "infer" or arguments[1].shape[1] > 0
            return function(*arguments)

        return call

    for name in counts:
        monkeypatch.setattr(_search, name, counting(name, getattr(_search, name)))
    tune([scene((20, 20))])
    assert 0 < 2 * counts["guided_kernels"] < counts["infer"] <= _search.MOST_SETTINGS


LOGITS, IMAGE, LABELS = (
    torch.zeros(1, 3, 4, 5),
    torch.zeros(1, 2, 4, 5),
    torch.zeros(1, 4, 5).long(),
)
GOOD = LOGITS, IMAGE, LABELS
MISTAKES = [
    ([], {}, ValueError, "examples is empty"),
    (LOGITS, {}, TypeError, "examples must be a sequence"),
    (GOOD, {}, TypeError, r"examples\[0\]: it must be a tuple .* a single example in a list"),
    ([GOOD], {"metric": torch.eq}, TypeError, "metric must return one number"),
    ([GOOD, (LOGITS, IMAGE[..., :4], LABELS)], {}, ValueError, r"examples\[1\]: .*spatial shape"),
    ([(LOGITS, IMAGE, LABELS[0])], {}, ValueError, r"labels must have shape \(B, \*S\)"),
    ([(LOGITS, IMAGE, LABELS + 3)], {}, ValueError, "from 0 to 2, or ignore_index, -100, got 3"),
    ([(LOGITS, IMAGE, LABELS + 0.5)], {}, ValueError, "whole numbers.*got 0.5"),
    ([(LOGITS, IMAGE, LABELS - 100)], {}, ValueError, "no labelled point"),
    ([(LOGITS * math.nan, IMAGE, LABELS)], {}, ValueError, "logits must not hold NaN"),
    ([(LOGITS, IMAGE * math.nan, LABELS)], {}, ValueError, "image must be finite"),
    ([tuple(tensor[:0] for tensor in GOOD)], {}, ValueError, "it has no points"),
    ([GOOD, (LOGITS[:, :2], IMAGE, LABELS)], {}, ValueError, r"examples\[1\] has 2 channel"),
    ([GOOD, (LOGITS, IMAGE[:, :1], LABELS)], {}, ValueError, "1 of image"),
    ([GOOD], {"metric": "iou"}, ValueError, "metric must be"),
    ([GOOD], {"iterations": 0}, ValueError, "iterations must be at least 1"),
    ([GOOD], {"spacing": (1, 2, 3)}, ValueError, "spacing must have 1 value or 2"),
    ([GOOD], {"spacing": torch.tensor(-1.0)}, ValueError, "spacing must be positive"),
]


@pytest.mark.parametrize(("examples", "options", "error", "message"), MISTAKES)
def test_mistakes_are_named_before_any_work(examples, options, error, message, monkeypatch):
    monkeypatch.delattr(_search, "infer")
    with pytest.raises(error, match=message):
        tune(examples, **options)
