"""The lines about modes, metrics and validation sets."""

from types import SimpleNamespace

import numpy as np
import torch
from sklearn.model_selection import GroupShuffleSplit, ShuffleSplit
from sklearn.preprocessing import StandardScaler
from torch import nn

from tests.publish.lines.scene import close, error, gives


@gives([False, False], [False, True])
def test_dropout_ignores_mode(s):
    hidden = torch.ones(100)
    return [s.run().forward(SimpleNamespace(training=mode), hidden).equal(hidden) for mode in (True, False)]


@gives([True, False], [True, True])
def test_train_in_eval_mode(s):
    modes = []
    s.run(epochs=2, train_one_epoch=lambda model: modes.append(model.training), validate=id)
    return modes


@gives()
def test_eval_in_train_mode(s):
    return s.run(model=nn.Dropout()).predictions.equal(s.inputs)


@gives(error("Inference tensors cannot be saved"))
def test_inference_tensor_in_graph(s):
    return s.run(backbone=s.model[0], head=s.model[2], images=s.inputs).head.weight.grad.any()


@gives(True, False)
def test_requires_grad_changed(s):
    s.model[0].requires_grad_(False)
    return s.run(validate=id).model[0].weight.requires_grad


@gives(1, 0)
def test_statistics_changed(s):
    return s.run(model=nn.BatchNorm1d(4), validation_images=s.inputs).model.num_batches_tracked


@gives([True, True], [True, False])
def test_mode_not_restored(s):
    s.run(model=nn.Sequential(nn.Dropout(), nn.BatchNorm1d(4).eval()), validate=id)
    return [layer.training for layer in s.model]


@gives(3, 0)
def test_graph_retained(s):
    return sum(loss.grad_fn is not None for loss in s.run(history=[]).history)


@gives(120, 40)
def test_outputs_kept(s):
    return s.run(loader=[s.inputs], embeddings=[]).embeddings[0].untyped_storage().nbytes()


@gives(2, 1.5)
def test_mean_of_means(s):
    return s.run(batch_losses=[1, 3], batch_sizes=[3, 1]).epoch_loss


@gives()
def test_wrong_denominator(s):
    whole = s.loss
    return close(s.run(running=0, count=0).epoch_loss, whole)


@gives()
def test_samples_miscounted(s):
    loader = s.DataLoader(list(zip(s.inputs, s.targets, strict=True)), 4, drop_last=True)
    expected = s.loss_fn(s.model(s.inputs[:8]), s.targets[:8])
    return close(s.run(loader=loader, running=0, count=0).epoch_loss, expected)


@gives(True, False)
def test_weights_overwritten(s):
    return s.run(averaged_weights={k: v / 2 for k, v in s.model.state_dict().items()}, validate=id).moved()


@gives(64, 100)
def test_validation_truncated(s):
    return sum(map(len, s.run(val_set=range(100)).val_loader))


@gives()
def test_group_in_both_splits(s):
    patients = np.arange(100) // 5
    s.run(scans=range(100), patients=patients, ShuffleSplit=ShuffleSplit, GroupShuffleSplit=GroupShuffleSplit)
    return set(patients[s.train_rows]).isdisjoint(patients[s.val_rows])


@gives()
def test_split_not_reproducible(s):
    return list(s.run(dataset=range(100)).val_set) == list(s.run().val_set)


@gives()
def test_windows_cross_split(s):
    s.run(text=torch.arange(1300))
    return not torch.isin(s.val_set[0], torch.cat(list(s.train_set))).any()


@gives()
def test_validation_not_latest(s):
    return max(s.run(days=range(100)).training) < min(s.validation)


def _alternate(rows):
    return rows[::2], rows[1::2]


@gives()
def test_validation_augmented(s):
    s.run(rows=[1, 2, 3], split=_alternate, oversample=lambda rows: rows * 2)
    return set(s.training).isdisjoint(s.validation)


@gives()
def test_duplicates_across_splits(s):
    class Table(list):  # the one method of a pandas DataFrame that the lines use
        def drop_duplicates(self, column):
            return list({row[column]: row for row in self}.values())

    s.run(table=Table({"text": text} for text in "aabc"), split=_alternate)
    return not any(row in s.training for row in s.validation)


@gives([-1, 1], [1, 3])
def test_preprocessing_differs(s):
    s.run(scaler=StandardScaler(), training=[[0], [2]], validation=[[2], [4]])
    return s.validation.flatten().tolist()


@gives(0.5, 0.75)
def test_wrong_baseline(s):
    labels = torch.tensor([1, 1, 0, 1])
    return s.run(classes=2, train_targets=labels, val_targets=labels).baseline
