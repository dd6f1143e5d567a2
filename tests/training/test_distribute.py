"""`distribute` on two ranks, compared with plain Keras on the joined data."""

import keras
import numpy as np
import pytest

import dbx_lib

X = np.random.RandomState(0).normal(size=(9, 3)).astype(np.float32)
Y = (X.sum(axis=1) > 0).astype(np.int32)
# In batches of 2, rank 0 has four steps (2, 2, 2, 1 examples) and rank 1 has one.
SHARES = [[0, 1, 4, 5, 6, 7, 8], [2, 3]]
STEPS = [[0, 1, 2, 3], [4, 5], [6, 7], [8]]


def make_model(seed, *, norm=False, built=True, penalty=None, noise=False, **options):
    keras.utils.set_random_seed(seed)
    layers = [keras.layers.Dense(4, "tanh", activity_regularizer=penalty), keras.layers.Dense(2)]
    layers[1:1] = [keras.layers.BatchNormalization(synchronized=norm == "pooled")] * bool(norm)
    layers[1:1] = [keras.layers.Dropout(0.3), keras.layers.GaussianNoise(0.1)] * noise
    model = keras.Sequential([keras.Input((3,))] * built + layers)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(0.05), loss, metrics=["accuracy"], **options)
    return model


def fit_in_many_ways():
    import tensorflow as tf

    rank = dbx_lib.current_worker().rank
    x, y, found = X[SHARES[rank]], Y[SHARES[rank]], {}

    def fit(name, model, data=(x, y), **options):
        options = {"epochs": 2, "shuffle": False, "verbose": 0, "batch_size": 2} | options
        history = dbx_lib.distribute(model).fit(*data, **options).history
        found[name] = model.get_weights(), history
        return model

    model = fit("uneven", make_model(rank), validation_data=(x, y))
    found["evaluate"] = model.evaluate(x, y, verbose=0)
    model.save(f"model-{rank}.keras")
    found["saved"] = keras.models.load_model(f"model-{rank}.keras").get_weights()
    stream = tf.data.Dataset.from_tensor_slices((x, y)).filter(lambda *_: True).batch(2)
    fit("unbuilt", make_model(rank, built=False, jit_compile=True), (stream,), batch_size=None)
    fit("pooled norm", make_model(rank, norm="pooled"), batch_size=3)
    fit("norm and noise", make_model(rank, norm=True, noise=True), batch_size=3)
    fit(
        "per worker", dbx_lib.distribute(make_model(rank, norm=True), per_worker=True), batch_size=3
    )
    fit("penalty", make_model(rank, penalty="l2"), batch_size=3)

    class OwnStep(keras.Sequential):
        def train_step(self, data):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((self(data[0]) - data[1]) ** 2)
            self.choose().apply(tape.gradient(loss, self.weights), self.weights)
            return {"loss": loss}

    def own_step(name):
        model = OwnStep([keras.Input((1,)), keras.layers.Dense(1, None, False, "zeros")])
        model.compile()
        model.held = {"mine": keras.optimizers.SGD(0.1)}
        stray = keras.optimizers.SGD(0.1)
        model.choose = lambda: model.held.get(name, stray)
        fit(name, model, (np.ones((1, 1)), np.full((1, 1), 1.0 + 2 * rank)), epochs=1)

    own_step("mine")
    try:
        own_step("stray")
    except dbx_lib.InputError as error:
        found["stray"] = str(error)

    seen, model = [], make_model(rank, norm=True)
    watch = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: seen.append(model.get_weights()),
        on_epoch_begin=lambda *_: rank == 0 and model.optimizer.learning_rate.assign(0.01),
    )
    stop = keras.callbacks.EarlyStopping("loss", min_delta=99, patience=1)
    fit("callbacks", model, epochs=9, callbacks=[watch] + [stop] * (rank == 0))
    found["each epoch"], found["rate"] = seen, float(model.optimizer.learning_rate.numpy())

    model = make_model(rank)
    halt = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda step, logs: setattr(model, "stop_training", step == 1)
    )
    fit("halted", model, epochs=9, callbacks=[halt] * (rank == 0))
    found["steps"] = int(model.optimizer.iterations.numpy())
    return found


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("distribute"))
        return dbx_lib.run(fit_in_many_ways, workers=2, launcher="local")


def flat(weights):
    return np.concatenate([weight.ravel() for weight in weights])


def test_uneven_shares_train_like_one_process_on_all_the_data(ranks):
    import tensorflow as tf

    steps = tf.data.Dataset.from_tensor_slices(tf.ragged.constant(STEPS))
    batches = steps.map(lambda step: (tf.gather(X, step), tf.gather(Y, step)))
    losses = (model := make_model(0)).fit(batches, epochs=2, verbose=0).history["loss"]
    final = model.evaluate(X, Y, verbose=0)
    for rank in ranks:
        weights, history = rank["uneven"]
        np.testing.assert_allclose(flat(weights), flat(model.get_weights()), atol=1e-5)
        assert history["loss"] == pytest.approx(losses, abs=1e-5)
        assert [history["val_loss"][-1], history["val_accuracy"][-1]] == pytest.approx(final, 1e-4)
        assert rank["evaluate"] == pytest.approx(final, 1e-4)
        assert (flat(rank["saved"]) == flat(weights)).all()


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("pooled norm", {"norm": "pooled"}),
        ("norm and noise", {"norm": True, "noise": True}),
        ("penalty", {"penalty": "l2"}),
    ],
)
def test_norm_noise_and_penalties_on_uneven_shares_equal_one_process(ranks, name, keys):
    model = make_model(0, **keys)
    for step in [[0, 1, 4, 2, 3], [5, 6, 7], [8]] * 2:
        model.train_on_batch(X[step], Y[step])
    np.testing.assert_allclose(flat(ranks[1][name][0]), flat(model.get_weights()), atol=1e-4)


def test_per_worker_takes_other_statistics_on_which_the_ranks_still_agree(ranks):
    first, second = (flat(rank["per worker"][0]) for rank in ranks)
    assert (first == second).all()
    assert np.abs(first - flat(ranks[0]["pooled norm"][0])).max() > 1e-2


def test_d4_with_a_train_step_and_optimizer_of_the_users_own(ranks):
    for rank in ranks:
        assert flat(rank["mine"][0]) == pytest.approx([0.4])
        assert "nothing was averaged" in rank["stray"]


def test_an_unbuilt_model_and_data_of_unknown_length(ranks):
    for rank in ranks:
        assert rank["unbuilt"][1]["loss"] == pytest.approx(rank["uneven"][1]["loss"], abs=1e-5)


def test_d2_all_ranks_follow_rank_zeros_callbacks(ranks):
    assert [len(rank["callbacks"][1]["loss"]) for rank in ranks] == [2, 2]
    assert [rank["rate"] for rank in ranks] == pytest.approx([0.01, 0.01])
    assert [rank["steps"] for rank in ranks] == [2, 2]
    for first, second in zip(*(rank["each epoch"] for rank in ranks), strict=True):
        assert (flat(first) == flat(second)).all()


def test_alone_it_changes_nothing(in_process):
    model = make_model(0)
    assert dbx_lib.distribute(model) is model
    assert "fit" not in vars(model)
    with pytest.raises(dbx_lib.InputError, match="Keras 3 model"):
        dbx_lib.distribute(make_model)
