"""The input encoder and the network of a learned reward."""

from collections.abc import Sequence
from types import SimpleNamespace

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from torch import nn

from rl_plugins.kernels.jit import bind
from rl_plugins.networks.compiled import CompiledBackend
from rl_plugins.networks.layer_tables import build_layer_tables
from rl_plugins.spaces.actions import ActionLayout
from rl_plugins.spaces.observations import ObservationLayout
from rl_plugins.utils.generator_lock import lock_global_generators
from rl_plugins_envs import checks

MAX_INPUTS, MAX_WIDTH, MAX_LAYERS = 20_000, 2048, 16
MAX_CACHED_BATCH_SIZES = 16


class InputEncoder:
    """Converts steps to network inputs: categories are one-hot, and all other entries are standardised."""

    def __init__(self, observation_space: spaces.Space, action_space: spaces.Space) -> None:
        self.layout, self.actions = ObservationLayout(observation_space), ActionLayout(action_space)
        if any(is_image_space(part.space) for part in self.layout.parts):
            raise ValueError(
                "a reward cannot be learned from images: use BC, or give the env other observations"
            )
        # Action rows have the layout of observation rows, except that those pack MultiBinary as bytes.
        is_multi_binary = isinstance(action_space, spaces.MultiBinary)
        self._layouts = (
            self.layout,
            ObservationLayout(spaces.Box(0, 1, action_space.shape) if is_multi_binary else action_space),
        )
        parts = [part for layout in self._layouts for part in layout.parts]
        widths = [sum(part.category_counts) or part.size for part in parts]
        self.obs_width, self.width = sum(widths[:-1]), sum(widths)
        if self.width > MAX_INPUTS:
            raise ValueError(
                f"a step encodes to {self.width:,} inputs; a reward network takes at most {MAX_INPUTS:,}"
            )
        self._is_numeric = np.repeat([not part.category_counts for part in parts], widths)
        self.mean, self.std = np.zeros(self.width, np.float32), np.ones(self.width, np.float32)

    def __call__(self, *rows: np.ndarray) -> np.ndarray:
        """Encode observation rows, followed by action rows if those are given too."""
        columns = []
        for layout, batch in zip(self._layouts, rows, strict=False):
            for part in layout.parts:
                values = part.get_view(batch).reshape(len(batch), -1)
                one_hot = [values[:, i, None] == np.arange(n) for i, n in enumerate(part.category_counts)]
                columns += one_hot or [values]
        encoded = np.concatenate(columns, axis=1, dtype=np.float32)
        return (encoded - self.mean[: encoded.shape[1]]) / self.std[: encoded.shape[1]]

    def fit_statistics(self, obs: np.ndarray, actions: np.ndarray) -> None:
        """Set the mean and standard deviation from these steps. Call it only once."""
        sample = self(obs, actions)
        std = sample.std(axis=0)
        self.mean = np.where(self._is_numeric, sample.mean(axis=0), 0).astype(np.float32)
        self.std = np.where(self._is_numeric & (std > 1e-6), std, 1).astype(np.float32)


class ScalarNetwork:
    """An MLP with one output, on the compiled route. Its initial output is 0 everywhere.

    It uses ReLU because, unlike tanh, that keeps a gradient far from the expert's steps, to guide a poor
    actor.
    """

    def __init__(self, n_inputs: int, hidden: Sequence[int], learning_rate: float = 0.0) -> None:
        if not isinstance(hidden, list | tuple) or len(hidden) > MAX_LAYERS:
            raise ValueError(f"hidden must be a list of up to {MAX_LAYERS} layers' widths, not {hidden!r}")
        self.widths = [n_inputs, *(checks.validate_int("hidden", width, 1, MAX_WIDTH) for width in hidden)]
        with lock_global_generators():
            layers = [
                part
                for pair in zip(self.widths, self.widths[1:], strict=False)
                for part in (nn.Linear(*pair), nn.ReLU())
            ]
            self.module = nn.Sequential(*layers, output_layer := nn.Linear(self.widths[-1], 1))
        nn.init.zeros_(output_layer.weight)
        nn.init.zeros_(output_layer.bias)
        policy_stub = SimpleNamespace(
            parameters=self.module.parameters, normalize_images=False, features_extractor=None
        )
        layer_tables = build_layer_tables(
            self.module.modules(),
            policy_stub,
            [list(self.module)],
            ObservationLayout(spaces.Box(-1, 1, (n_inputs,))),
        )
        self._backend = CompiledBackend(
            layer_tables, torch.optim.Adam(self.module.parameters(), learning_rate)
        )
        self._backend.optimizer.load_settings(np.inf)
        self._calls_by_batch: dict[tuple[bool, int], tuple] = {}

    def __call__(self, inputs: np.ndarray, training: bool = False) -> np.ndarray:
        """Return the output for each row of `inputs`. `training` keeps the activations for `backward`."""
        if (key := (training, len(inputs))) not in self._calls_by_batch:
            if len(self._calls_by_batch) > MAX_CACHED_BATCH_SIZES:
                self._calls_by_batch.clear()
            rows, out = np.zeros(inputs.shape, np.float32), np.zeros((len(inputs), 1), np.float32)
            trainable = self._backend.make_trainable_network(len(rows)) if training else None
            network = trainable.network if trainable else self._backend.make_network(len(rows))
            self._calls_by_batch[key] = rows, out, bind(network.infer, rows, out), trainable
        rows, out, forward, trainable = self._calls_by_batch[key]
        rows[:] = inputs
        forward()
        if training:
            self._trainable = trainable
        return out[:, 0].copy()

    def backward(self, grad_output: np.ndarray) -> None:
        self._trainable.backward(grad_output.astype(np.float32).reshape(-1, 1))

    def step(self) -> None:
        self._trainable.step()
