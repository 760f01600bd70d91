"""`jax_norms.keras.fuse` changes nothing that a user of Keras can see."""

import zipfile

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from trainer_checks import (
    assert_close_trees,
    assert_takes_output_layer,
    calling,
    changes,
    follow_recipe,
    import_keras,
)

import jax_norms

keras = import_keras()
layers = keras.layers
tiny = pytest.mark.usefixtures("tiny_training")

CLASSES = 64
random = np.random.default_rng(0)
TOKENS = random.integers(1, CLASSES, (8, 6)) * (np.arange(6) < random.integers(2, 7, (8, 1)))
FEATURES, LABELS = random.normal(size=(8, 16)).astype(np.float32), np.arange(8, dtype=np.int32) % 3


def language_model(vocabulary=CLASSES, width=16):
    """Returns a model with a mask, a random stream and a loss that a layer adds."""
    keras.utils.set_random_seed(0)
    tokens = keras.Input((None,), dtype="int32")
    x = layers.Embedding(vocabulary, width, mask_zero=True)(tokens)
    update = layers.Dense(width, activity_regularizer="l2")(layers.Dropout(0.25)(x))
    x = layers.LayerNormalization()(layers.Add()([x, update]))
    return keras.Model(tokens, layers.Dense(vocabulary)(x))


def classifier(kind=keras.Model):
    """Returns a model with running statistics."""
    keras.utils.set_random_seed(0)
    features = keras.Input((16,))
    x = layers.BatchNormalization()(layers.Dense(16, use_bias=False)(features))
    return kind(features, layers.Dense(CLASSES)(x))


def compiled(model, **options):
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    options.setdefault("metrics", ["accuracy"])
    model.compile(keras.optimizers.SGD(0.5), loss, **options)
    return model


def fit(model, x, y, **options):
    """Returns the history of two short epochs, and what they did to the weights."""
    before = model.get_weights()
    history = model.fit(x, y, batch_size=4, epochs=2, shuffle=False, verbose=0, **options).history
    return history, changes(model.get_weights(), before)


@tiny
def test_fit_evaluate_and_predict_keep_masks_sample_weights_and_metrics():
    weights = random.uniform(size=TOKENS.shape)
    plain, fused = language_model(), language_model()
    follow_recipe("Keras", model=fused)
    for model in plain, fused:
        compiled(model, weighted_metrics=["accuracy"])
    # On a CPU, Keras's argmax changes the logits first, which keeps the output layer with XLA.
    loss = "cross_entropy" if jax.default_backend() == "cpu" else "linear_"
    for run, ops in [
        (lambda m: fit(m, TOKENS, TOKENS, sample_weight=weights), ["norm", loss]),
        (lambda m: m.evaluate(TOKENS, TOKENS, sample_weight=weights, verbose=0), [loss]),
        (lambda m: m.predict(TOKENS, verbose=0), ["norm"]),
    ]:
        with calling(*ops):
            got = run(fused)
        assert_close_trees(got, run(plain))


@tiny
def test_a_model_that_has_trained_keeps_its_state_class_weights_and_files(tmp_path):
    def run(fuse, file):
        model = compiled(classifier())
        model.train_on_batch(FEATURES[:4], LABELS[:4])
        results = fit(fuse(model), FEATURES, LABELS, class_weight={0: 3.0, 1: 0.0, 2: 1.0})
        model.save(file)
        return results, [v.numpy() for v in keras.saving.load_model(file).variables]

    with calling("batch_norm"):
        got = run(jax_norms.keras.fuse, tmp_path / "fused.keras")
    assert_close_trees(got, run(lambda model: model, tmp_path / "plain.keras"))
    assert b"jax_norms" not in zipfile.ZipFile(tmp_path / "fused.keras").read("config.json")


@tiny
def test_a_metric_need_not_be_differentiable():
    def median(labels, logits):
        return jax.pure_callback(np.median, jax.ShapeDtypeStruct((), jnp.float32), logits)

    plain, fused = (compiled(classifier(), metrics=[median]) for _ in range(2))
    jax_norms.keras.fuse(fused)
    assert_close_trees(fit(fused, FEATURES, LABELS), fit(plain, FEATURES, LABELS))


@tiny
def test_a_train_step_of_the_user_is_fused_and_gets_the_predictions():
    class Model(keras.Model):
        def train_step(self, state, data):
            weights, others, optimizer, metrics = state
            gradient = jax.grad(self.compute_loss_and_updates, has_aux=True)
            gradients, (_, logits, others, _) = gradient(
                weights, others, metrics, *data, None, True, optimizer
            )
            weights, optimizer = self.optimizer.stateless_apply(optimizer, gradients, weights)
            return {"largest": logits.max()}, (weights, others, optimizer, metrics)

    with calling("batch_norm"):
        got = fit(jax_norms.keras.fuse(compiled(classifier(Model))), FEATURES, LABELS)
    assert_close_trees(got, fit(compiled(classifier(Model)), FEATURES, LABELS))


def test_a_train_step_that_cannot_be_fused_warns():
    class Model(keras.Model):
        def train_step(self, state, data):
            return {}, state

    with pytest.warns(RuntimeWarning, match="put jax_norms.fuse around"):
        jax_norms.keras.fuse(classifier(Model)).train_step((), ())


@pytest.mark.filterwarnings("error:fuse")
def test_a_prediction_with_nothing_to_fuse_does_not_warn():
    jax_norms.keras.fuse(classifier()).predict(FEATURES, verbose=0)


def step_types(model, *batch):
    """Returns the arguments of `train_step`, for a model that is compiled."""
    model._symbolic_build(data_batch=batch)
    groups = model.trainable_variables, model.non_trainable_variables
    groups += model.optimizer.variables, model.metrics_variables
    return tuple([variable.value for variable in group] for group in groups), batch


def test_the_options_of_the_last_call_reach_fuse():
    model = compiled(classifier())
    jax_norms.keras.fuse(jax_norms.keras.fuse(model, implementation="cuda"), implementation="xla")
    calls = jax_norms.explain(model.train_step)(*step_types(model, FEATURES, LABELS)).calls
    assert 'implementation="xla"' in {call.reason for call in calls}


def test_the_output_layer_is_taken_at_a_real_size(native):
    model = jax_norms.keras.fuse(compiled(language_model(32000, 256), metrics=[]))
    tokens = jnp.ones((8, 1024), jnp.int32)
    assert_takes_output_layer(model.train_step, *step_types(model, tokens, tokens))


def test_bad_input_is_refused(monkeypatch):
    model = classifier()
    with pytest.raises(TypeError, match=r"model.*keras\.Model.*Dense"):
        jax_norms.keras.fuse(layers.Dense(1))
    with pytest.raises(ValueError, match="implementation"):
        jax_norms.keras.fuse(model, implementation="triton")
    with pytest.raises(TypeError, match="implementatoin"):
        jax_norms.keras.fuse(model, implementatoin="xla")
    monkeypatch.setattr(keras.config, "is_nnx_enabled", lambda: True)
    with pytest.raises(RuntimeError, match="KERAS_NNX_ENABLED=false"):
        jax_norms.keras.fuse(model)
    monkeypatch.setattr(keras.backend, "backend", lambda: "torch")
    with pytest.raises(RuntimeError, match=r"'torch'.*KERAS_BACKEND=jax"):
        jax_norms.keras.fuse(model)
    assert "train_step" not in vars(model)
