import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from lockstep.data import offline
from lockstep.data.augment import Augmentation
from lockstep.data.dataset import DataSet, Split, hold_out
from lockstep.data.loader import BatchLoader, Sampler, Stream
from tests.support import MLP, run, training, weights

SIZE = 23
# Each sample's one input is its own number.
NUMBERED = DataSet(*[Split(torch.arange(SIZE)[:, None].float(), torch.arange(SIZE) % 3)] * 2, ("a", "b", "c"))


def epoch(loader, number=0):
    steps = range(number * loader.steps_per_epoch + 1, (number + 1) * loader.steps_per_epoch + 1)
    return [torch.cat(parts, dim=1) for parts in zip(*(loader.batch(step)[:2] for step in steps), strict=True)]


def samples(sampler, streams, number=0):
    return epoch(BatchLoader(NUMBERED, streams, sampler, 5, Augmentation()), number)[0][..., 0].long().tolist()


def test_shuffle_gives_every_member_every_sample_in_its_own_new_order():
    orders = [order for number in (0, 1) for order in samples(Sampler(SIZE), [Stream(0), Stream(1)], number)]
    assert all(sorted(order) == list(range(SIZE)) for order in orders)
    assert len(set(map(tuple, orders))) == 4


def test_shared_members_share_one_batch():
    assert len(training(f"{MLP} ensemble.size=4 ensemble.sampling=shared").loader.batch(1).inputs) == 1


def test_a_bootstrap_is_one_fixed_resample_and_the_rest_is_out_of_bag():
    sampler, streams = Sampler(SIZE, bootstrap=True), [Stream(seed) for seed in range(200)]
    first, second = samples(sampler, streams), samples(sampler, streams, 1)
    assert first != second and list(map(sorted, first)) == list(map(sorted, second))  # noqa: PT018
    unseen = torch.cat(
        [b.unseen for b in BatchLoader(NUMBERED, streams, sampler, 5, Augmentation()).splits(7)["out_of_bag"]()], 1
    )
    assert unseen.tolist() == [[n not in drawn for n in range(SIZE)] for drawn in first]
    assert unseen.float().mean().item() == pytest.approx((1 - 1 / SIZE) ** SIZE, abs=0.02)


def test_kfold_holds_every_sample_out_exactly_once():
    folds = samples(Sampler(SIZE, folds=5), [Stream(k, fold=k) for k in range(5)])
    held = [set(range(SIZE)) - set(fold) for fold in folds]
    assert sorted(n for fold in held for n in fold) == list(range(SIZE))
    assert {len(fold) for fold in held} == {4, 5}


def test_out_of_bag_accuracy_is_the_vote_of_those_who_never_saw_a_sample():
    overrides = f"{MLP} model.hidden=[] ensemble.size=3 ensemble.sampling=bootstrap train.epochs=1"
    result, loader = run(overrides), training(overrides).loader
    inputs, labels, *_ = next(iter(loader.splits(40)["out_of_bag"]()))
    unseen = ~(epoch(loader)[0][:, :, None] == inputs).flatten(3).all(3).any(1)
    p = (inputs.flatten(1) @ weights("run")["head.weight"].mT + weights("run")["head.bias"][:, None]).softmax(-1)
    hits = ((p * unseen[..., None]).sum(0).argmax(1) == labels)[unseen.any(0)]
    assert result["out_of_bag"]["count"] == len(hits) < 40
    assert result["out_of_bag"]["accuracy"] == pytest.approx(hits.float().mean().item())


def test_a_samples_augmentation_depends_on_neither_the_batch_size_nor_the_other_members():
    data, augmentation = offline.synthetic(0, 20, 4, (3, 6, 9), 4), Augmentation(crop=2, flip=True, mixup=0.5)
    alone = epoch(BatchLoader(data, [Stream(9)], Sampler(20), 3, augmentation), 2)
    among = epoch(BatchLoader(data, [Stream(1), Stream(9)], Sampler(20), 8, augmentation), 2)
    assert all(torch.equal(a[0], b[1]) for a, b in zip(alone, among, strict=True))
    assert data.train.inputs.dtype == torch.uint8


def test_crop_and_flip_reach_every_window_of_the_padded_image_and_nothing_else():
    image = torch.randint(1, 255, (2, 5, 7), dtype=torch.uint8)
    moved = Augmentation(crop=1, flip=True).move(image.expand(1, 500, -1, -1, -1), 0, 0, np.arange(500)[None])[0]
    windows = [F.pad(image, [1] * 4)[:, top : top + 5, left : left + 7] for top in range(3) for left in range(3)]
    expected = {each.numpy().tobytes() for window in windows for each in (window, window.flip(-1))}
    assert {each.numpy().tobytes() for each in moved} == expected


def test_alternating_flips_show_each_image_both_ways_in_any_two_epochs_in_a_row():
    images = torch.randint(255, (1, 200, 2, 3, 4), dtype=torch.uint8)
    epochs = [Augmentation(flip="alternating").move(images, 5, number, np.arange(200)[None]) for number in range(3)]
    assert torch.equal(epochs[1], epochs[0].flip(-1))
    assert torch.equal(epochs[2], epochs[0])
    assert (epochs[0] == images).flatten(2).all(2).sum() == pytest.approx(100, abs=25)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.float32])
def test_the_first_epochs_get_images_that_are_shrunk_as_pillow_shrinks_them(dtype):
    images = torch.randint(256, (2, 3, 1, 8, 12)).to(dtype)
    shrinking = Augmentation(shrink=0.75, shrunk_epochs=2)
    small = shrinking.resize(images, 1)
    expected = Image.fromarray(images[1, 2, 0].float().numpy()).resize((9, 6), Image.Resampling.BILINEAR)
    assert (small.shape, small.dtype) == ((2, 3, 1, 6, 9), dtype)
    assert small[1, 2, 0].numpy() == pytest.approx(np.array(expected), abs=1.01 if dtype == torch.uint8 else 0.51)
    assert torch.equal(shrinking.resize(images, 2), images)


def test_mixup_mixes_inputs_and_labels_alike_by_a_beta_share():
    data = DataSet(*[Split(torch.eye(2)[torch.arange(4000) % 2], torch.arange(4000) % 2)] * 2, ("a", "b"))
    inputs, targets = epoch(BatchLoader(data, [Stream(0)], Sampler(4000), 1000, Augmentation(mixup=2.0)))
    torch.testing.assert_close(inputs, targets)
    shares = targets[0, :, 0][targets[0].prod(1) > 1e-6]
    assert len(shares) == pytest.approx(2000, rel=0.1)
    assert shares.var().item() == pytest.approx(1 / (4 * (2 * 2.0 + 1)), rel=0.1)


def test_a_held_out_split_is_stratified_disjoint_and_fixed_by_its_seed():
    split = Split(torch.arange(100), torch.tensor([0] * 80 + [1] * 20))
    train, val = hold_out(split, 0.25, seed=1)
    assert val.labels.bincount().tolist() == [20, 5]
    assert sorted(torch.cat([train.inputs, val.inputs]).tolist()) == list(range(100))
    assert torch.equal(hold_out(split, 0.25, 1)[1].inputs, val.inputs)
    assert not torch.equal(hold_out(split, 0.25, 2)[1].inputs, val.inputs)


def test_spirals_lie_on_their_arms_and_the_test_set_covers_them():
    data = offline.spirals(0, 100, 2000, rotations=1, noise=0)
    for points, labels in (data.train, data.test):
        radius = points.norm(dim=1)
        torch.testing.assert_close(radius**2, torch.linspace(0, 1, len(labels)))
        arm = torch.polar(radius, 2 * torch.pi * radius) * (2 * labels - 1)
        torch.testing.assert_close(torch.view_as_real(arm), points)
