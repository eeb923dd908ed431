"""Writing an SB3 model file, and reading and editing its members."""

import base64
import json
import zipfile

import numpy as np
import stable_baselines3 as sb3

from small_models import CARTPOLE


def read_member(name, path="sb3_model.zip"):
    with zipfile.ZipFile(path) as archive:
        return archive.read(name)


def read_entries(path="sb3_model.zip"):
    return json.loads(read_member("data", path))


def replace_members(replacements, source="sb3_model.zip", destination="edited.zip"):
    with zipfile.ZipFile(source) as original, zipfile.ZipFile(destination, "w") as edited:
        for name in original.namelist():
            edited.writestr(name, replacements.get(name) or original.read(name))
    return destination


def replace_pickle(field, content, source="sb3_model.zip"):
    """Return the path of a copy whose `field` holds these bytes as its pickle."""
    entry = {":serialized:": base64.b64encode(content).decode()}
    return replace_members({"data": json.dumps(read_entries(source) | {field: entry})}, source)


FAST_SETTINGS = {
    "DQN": {"buffer_size": 100, "learning_starts": 8},
    "A2C": {},
    "PPO": {"n_steps": 10, "batch_size": 5, "n_epochs": 2},
}


def train_and_save_sb3_model(name, env=CARTPOLE, policy="MlpPolicy", **settings):
    """Train SB3's algorithm `name` for 40 steps, save it as sb3_model.zip, and return it."""
    settings = (
        {"seed": 0, "device": "cpu", "policy_kwargs": {"net_arch": [8]}} | FAST_SETTINGS[name] | settings
    )
    (model := getattr(sb3, name)(policy, env, **settings).learn(40)).save("sb3_model")
    return model


def assert_same_actions(model, other, space):
    space.seed(0)
    for obs in (space.sample() for _ in range(10)):
        np.testing.assert_allclose(
            *(m.predict(obs, deterministic=True)[0] for m in (model, other)), atol=1e-6
        )
