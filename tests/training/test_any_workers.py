"""With no key set, a step's dropout and batch statistics do not depend on workers or on XLA."""

import time

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import dbx_lib
from dbx_lib.data.order import share
from dbx_lib.experiment.definition import load_experiment
from dbx_lib.experiment.passes import BatchPlan, choices_of_whole_groups
from dbx_lib.inference.stored_model import read_values
from dbx_lib.launch.worker import Worker
from dbx_lib.specs import RGB, Batch
from dbx_lib.targets.classes import OneClass
from dbx_lib.training.draws import Draws
from dbx_lib.training.layers import Slots
from dbx_lib.training.start import assemble
from dbx_lib.training.step import TrainingStep
from tests import shallow

SIDE = 8


class Own(keras.Layer):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def call(self, x, training=False):
        return self.function(x) if training else x


class OwnNorm(layers.BatchNormalization):
    def call(self, x, training=None):
        return 2 * super().call(x, training=training)


def around(*middle):
    first = [keras.Input((SIDE, SIDE, 3)), layers.Rescaling(1 / 255), layers.Conv2D(4, 3)]
    return keras.Sequential([*first, *middle, layers.Flatten(), layers.Dense(2)])


def usual(*_):
    flat = [layers.Flatten(), layers.Dense(5), layers.BatchNormalization(momentum=0.5, scale=False)]
    norm = layers.BatchNormalization(momentum=0.5)
    return around(norm, layers.Activation("tanh"), layers.Dropout(0.3), *flat)


def with_every_random_layer(*_):
    class Attending(keras.Layer):
        def __init__(self):
            super().__init__()
            self.attention = layers.MultiHeadAttention(2, 2, dropout=0.3)

        def call(self, x, training=False):
            return x + self.attention(x, x, training=training)

    def drop_path(x):  # as Keras' ConvNeXt has it
        return x * tf.floor(0.7 + keras.random.uniform((keras.ops.shape(x)[0], 1, 1, 1)))

    def by_window(x):
        return tf.reshape(tf.nn.dropout(tf.reshape(x, [-1, 5, 4]), 0.2), tf.shape(x))

    return around(
        *(layers.RandomFlip(), layers.RandomRotation(0.1), layers.RandomCrop(5, 5)),
        layers.CenterCrop(5, 5),  # newer Keras does not crop at random in evaluation
        *(layers.SpatialDropout2D(0.2), layers.GaussianNoise(0.1), layers.GaussianDropout(0.1)),
        *(layers.Dropout(0.2, noise_shape=(1, 5, 1, 4)), Own(drop_path), Own(by_window)),
        Own(tf.function(lambda x: x + tf.random.normal(tf.shape(x), stddev=0.1))),
        Own(lambda x: x + keras.random.normal((5, 4), stddev=0.1)),  # the same for all examples
        *(layers.Reshape((25, 4)), layers.AlphaDropout(0.1), Attending()),
    )


def with_other_norms(*_):
    class Masked(keras.Layer):
        def __init__(self):
            super().__init__()
            self.norm = layers.BatchNormalization(momentum=0.5)

        def call(self, x, training=False):
            return self.norm(x, training=training, mask=x[..., 0] > x[..., 1])

    return around(OwnNorm(), layers.Activation("tanh"), Masked())


TINY = {"name": "resnet18", "width": 1 / 16, "stem": "small", "activation": "tanh"}
# The model, the batch, the keys for one worker, and the further keys for three.
CASES = {
    "one group": (usual, 7, {}, {"steps_per_call": 2, "xla": True}),
    "whole groups": (usual, 96, {}, {"xla": True}),
    "spanning groups": (usual, 70, {"xla": True}, {}),
    "fixed passes": (usual, 131, {"accumulation_steps": 2, "xla": True}, {}),
    "chosen passes": (usual, 161, {}, {"accumulation_steps": 2, "is_auto": True}),
    "random layers": (with_every_random_layer, 5, {}, {}),
    "other norms": (with_other_norms, 64, {}, {}),
    "built in": (TINY | {"dropout": 0.3, "stochastic_depth": 0.3}, 16, {}, {}),
}


def trained(model, batch, worker, *, is_auto=False, edition=2, **keys):
    """The weights after two steps, and whether XLA made them."""
    plain = {"task": "classification", "train_data": {"type": "arrays", "path": "unused"}}
    plain |= {"model": {"builder": model} if callable(model) else model, "image_size": SIDE}
    plain |= {"optimizer": "sgd", "global_batch_size": batch, "epochs": 1}
    experiment = load_experiment(plain | keys, edition=edition)
    with shallow.backbones():
        network, objective, updater, state, _ = assemble(
            experiment, RGB, OneClass(num_classes=2), worker
        )
    state.align(worker)
    slots = share(batch, rank=worker.rank, world_size=worker.size)
    step = TrainingStep(
        network, updater, objective, worker, experiment, slots.start, is_auto=is_auto
    )
    batches = [made_up(batch, seed).map(lambda part: part[slots]) for seed in range(2)]
    for number in range(0, 2, count := experiment.steps_per_call):
        step(batches[number : number + count], step=number, rates=[0.02] * count, votes=[0])
    return read_values(state.main_weights), step._uses_xla


def made_up(count, seed):
    """Later slots are brighter, so that other groups would have other statistics."""
    random, light = np.random.RandomState(seed), np.linspace(50, 255, count)[:, None, None, None]
    pixels = random.uniform(size=(count, SIDE, SIDE, 3)) * light
    return Batch(pixels.astype(np.uint8), random.randint(2, size=count).astype(np.int32))


def train_all():
    worker = dbx_lib.current_worker()
    return {
        name: trained(model, batch, worker, **keys | more)
        for name, (model, batch, keys, more) in CASES.items()
    }


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("any_workers"))
        return dbx_lib.run(train_all, workers=3, launcher="local")


@pytest.mark.parametrize("name", CASES)
def test_three_workers_reach_the_weights_of_one(ranks, name, in_process):
    model, batch, keys, _ = CASES[name]
    alone, uses_xla = trained(model, batch, Worker(), **keys)
    assert uses_xla == keys.get("xla", False)
    for weights, uses_xla in (rank[name] for rank in ranks):
        assert uses_xla == (name == "whole groups")
        for key, wanted in alone.items():
            np.testing.assert_allclose(weights[key], wanted, atol=2e-5, err_msg=key)


@pytest.mark.slow
def test_no_sum_within_the_passes_overtakes_that_of_the_counts(in_process):
    """Ranks that began them in different orders would wait for ever, if each had one thread."""
    ended = []

    def add_up(tensor, name):
        def exchange(own):
            time.sleep(0.2 * name.startswith("counts"))
            ended.append(name.partition(".")[0])
            return own

        return tf.ensure_shape(tf.numpy_function(exchange, [tensor], tensor.dtype), tensor.shape)

    model, batch, keys, _ = CASES["fixed passes"]
    trained(model, batch, Worker(rank=0, size=3, add_up=add_up), **keys)
    in_steps = [name for name in ended if name == "counts" or name.endswith("moments")]
    assert in_steps[0] == "counts" and len({*in_steps}) > 1


@pytest.mark.short
@pytest.mark.slow
def test_random_layers_draw_the_same_in_any_passes(in_process):
    whole, _ = trained(with_every_random_layer, 5, Worker())
    cut, _ = trained(with_every_random_layer, 5, Worker(), accumulation_steps=2)
    for key, wanted in whole.items():
        np.testing.assert_allclose(cut[key], wanted, atol=1e-5, err_msg=key)


@pytest.mark.short
@pytest.mark.parametrize(("keys", "groups"), [({}, 2), ({"sync_batch_norm": True}, 1)])
def test_the_moving_variance_is_the_mean_of_the_groups(keys, groups, in_process):
    def build(*_):
        first = [keras.Input((SIDE, SIDE, 3)), layers.BatchNormalization(momentum=0.0, name="norm")]
        return keras.Sequential([*first, layers.Flatten(), layers.Dense(2)])

    weights, _ = trained({"builder": build} | keys, 64, Worker())
    wanted = made_up(64, 1).images.reshape(groups, -1, 3).var(axis=1).mean(axis=0)
    np.testing.assert_allclose(weights["norm/moving_variance"], wanted, rtol=1e-4)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x - tf.reduce_mean(x, axis=0),
        lambda x: keras.random.shuffle(x),
        lambda x: x + tf.random.get_global_generator().normal(tf.shape(x)),
    ],
)
def test_a_layer_that_cannot_be_alike_is_refused_on_several_workers(function, in_process):
    def build(*_):
        return around(Own(function))

    pair = Worker(size=2, add_up=lambda own, _: own)
    with pytest.raises(dbx_lib.InputError, match=r"number of workers.*model\.per_worker"):
        trained(build, 4, pair)


def test_per_worker_keeps_the_draws_and_statistics_of_edition_one(in_process):
    def weights(model, **keys):
        names = []
        pair = Worker(size=2, add_up=lambda own, name: (names.append(name), own)[1])
        return trained(model, 8, pair, **keys)[0], any("moments" in name for name in names)

    old, has_sums = weights(usual, edition=1)
    assert not has_sums and weights(usual)[1]
    np.testing.assert_equal(weights({"builder": usual, "per_worker": True}), (old, False))


@pytest.mark.short
def test_draws_have_their_distributions_and_are_unrelated():
    slots, shape = Slots(), (200, 500)
    draws = Draws(keras.Sequential(), slots)

    def drawn(key):
        slots.assign(key=key, first=0, stride=1, count=shape[0])
        with draws.for_each_example():
            kinds = (keras.random.uniform, keras.random.normal, keras.random.truncated_normal)
            more = keras.random.dropout(tf.ones(shape), 0.25), keras.random.randint(shape, 2, 5)
            return np.array([*(kind(shape) for kind in kinds), *more], float)

    values = drawn(0)
    assert values.mean(axis=(1, 2)) == pytest.approx([0.5, 0, 0, 1, 3], abs=0.01)
    deviations = [12**-0.5, 1, 0.8796, 3**-0.5, (2 / 3) ** 0.5]
    assert values.std(axis=(1, 2)) == pytest.approx(deviations, abs=0.01)
    others = [drawn(1), np.roll(values, 1, axis=1), np.roll(values, 1, axis=2)]
    related = np.corrcoef(np.concatenate([values, *others]).reshape(20, -1))
    assert np.abs(related - np.eye(20)).max() < 0.02
    # No two examples have masks that are alike: chance gives a deviation of 0.045.
    assert np.abs(np.corrcoef(values[3]) - np.eye(200)).max() < 0.25


@pytest.mark.parametrize("batch", [5, 32, 63, 64, 100, 161, 256, 1000])
def test_each_slot_is_in_one_pass_with_the_rest_of_its_group(batch):
    for workers in range(1, 6):
        single = BatchPlan(global_batch_size=batch, workers=1).groups()
        assert min(batch, 32) <= np.bincount(single).min() <= np.bincount(single).max() < 64
        ways = [(passes, True) for passes in choices_of_whole_groups(batch, workers, None)]
        for passes, whole in [*ways, (min(3, batch // workers), False)]:
            plan = BatchPlan(
                global_batch_size=batch, workers=workers, passes=passes, whole_groups=whole
            )
            held = [x for rank in range(workers) for x in enumerate(plan.slots(rank))]
            assert sorted(slot for _, slots in held for slot in slots) == [*range(batch)]
            assert all(slots for _, slots in held)
            groups = plan.groups()
            assert len({(n, g) for n, slots in held for g in groups[slots]}) == groups.max() + 1
            assert not whole or (groups == single).all()


def test_workers_that_hold_whole_groups_exchange_no_statistics():
    def spanning(workers, passes=1):
        return BatchPlan(global_batch_size=256, workers=workers, passes=passes).spanning_groups()

    assert spanning(2) == spanning(8) == spanning(4, passes=2) == []
    assert spanning(3) == [2, 5]
