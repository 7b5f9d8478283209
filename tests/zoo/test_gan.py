import numpy as np
import pytest

from lbref import zoo


def test_each_step_of_the_gan_moves_one_players_weights():
    net = zoo.dcgan(16, 3, width=2, latent=3)
    model, images = net.model(backend="reference"), net.random_batch(5)
    for player in "discriminator", "generator":
        before = dict(model.weights)
        model.train_step(images)
        moved = {key for key in model.network.trainable() if (model.weights[key] != before[key]).any()}
        assert moved == {key for key in model.network.trainable() if key.startswith(player)}
        assert model.engine.last_shapes == {"image": (5, 3, 16, 16)}
    assert model.predict(images)["fake"].shape == (5, 3, 16, 16)


@pytest.mark.slow
def test_the_gan_learns_to_draw_every_digit():
    (train, test), model = zoo.digits(), zoo.dcgan().model()

    def nearest(images):
        distances = np.linalg.norm(images.reshape(-1, 1, 64) - train["image"].reshape(-1, 64), axis=2)
        return distances.min(axis=1).mean(), train["label"][distances.argmin(axis=1)]

    untrained, _ = nearest(model.predict(test["image"])["fake"])
    model.fit(train["image"], epochs=200, batch_size=64, progress=False)
    distance, labels = nearest(model.predict(test["image"])["fake"])
    assert distance < 1.5 * nearest(test["image"])[0] < 0.6 * untrained
    assert np.bincount(labels, minlength=10).min() >= 10
