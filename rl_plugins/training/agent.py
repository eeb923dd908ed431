"""The base class of our algorithms: what they share, and do differently from SB3's BaseAlgorithm."""

import contextlib
import math
import os
import time
from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from types import MappingProxyType
from typing import Any, ClassVar, Self, override

import torch
from stable_baselines3.common import utils
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback, CallbackList
from stable_baselines3.common.logger import HumanOutputFormat
from stable_baselines3.common.type_aliases import MaybeCallback, RolloutReturn, Schedule, TrainFreq
from stable_baselines3.common.vec_env import VecEnv, VecNormalize, unwrap_vec_normalize

from rl_plugins.atari.vec_env import make_atari_vec
from rl_plugins.experience.collectors.base import Collector
from rl_plugins.experience.collectors.factory import make_collector
from rl_plugins.experience.env_wrappers import restart_env_checks
from rl_plugins.experience.envs import AnyEnv, EnvSpaces, convert_to_vec_env, get_env_id
from rl_plugins.experience.masks import require_masks
from rl_plugins.experience.normalizer import Normalizer, has_obs_statistics, validate_mode
from rl_plugins.experience.sb3_wrappers import vec_normalize_state
from rl_plugins.networks.convolutions import PRECISIONS
from rl_plugins.networks.route import ROUTES, Route, choose_device
from rl_plugins.policies.sharing import preserve_frozen_weights, unshare_target
from rl_plugins.spaces.actions import ActionLayout
from rl_plugins.spaces.observations import ObservationLayout
from rl_plugins.storage import model_file, parameters, schedules, structure
from rl_plugins.storage.archive import ArchiveReader, PathOrFile
from rl_plugins.storage.counters import COUNTER_KEYS
from rl_plugins.storage.export.sb3_model import convert_to_sb3, get_exportable_schedule
from rl_plugins.storage.sb3_files import MISSING_STATISTICS_MESSAGE, ModelReader, read_vec_normalize
from rl_plugins.training import user_attributes
from rl_plugins.training.callbacks import ProgressBar, combine_callbacks
from rl_plugins.training.interfaces import UNLIMITED, LearnArguments, LoopInputs, TrainingLoop
from rl_plugins.training.logs import has_log_readers, make_logger, record_run_statistics
from rl_plugins.training.model_loading import load_model
from rl_plugins.training.normalizer_loading import read_normalizer
from rl_plugins.training.presets import get_preset, parse_schedules
from rl_plugins.training.settings import (
    alias_setting,
    is_assignable,
    schedule_setting,
    setting,
    validate_kwargs,
)
from rl_plugins.training.updates import Metrics, Updater, UpdateRecord, list_log_keys
from rl_plugins.utils import interrupts
from rl_plugins.utils.copying import copy_data
from rl_plugins.utils.generator_lock import lock_global_generators
from rl_plugins.utils.overrides import is_original_function, is_original_hook, original_hook
from rl_plugins.utils.randomness import RandomStreams
from rl_plugins.utils.sb3_internals import NEVER_CALLED, NEVER_CALLED_ON_POLICY
from rl_plugins.utils.staleness import Cache
from rl_plugins.utils.torch_internals import unwrap_compiled
from rl_plugins_envs import checks
from rl_plugins_envs.atari.games import is_game
from rl_plugins_envs.compiled.dependencies import expire_large_arrays


def validate_learning_rate(name: str, value: Any) -> float | Schedule:
    return value if callable(value) else checks.validate_number(name, value, 0, 1e30)


class Agent[RouteType: Route](BaseAlgorithm):
    """What a model keeps between runs: its settings, policy, env and counters. A Loop has the rest."""

    # What an algorithm declares
    name: ClassVar[str]  # in its files
    _sb3_class: ClassVar[type[BaseAlgorithm]]  # for `to_sb3`
    loop_class: ClassVar[Callable[..., TrainingLoop]]
    update_function: Callable[..., None]  # updates.py describes it and its two records.
    settings_class: ClassVar[type[UpdateRecord]]
    metrics_class: ClassVar[type[UpdateRecord]]
    logged: ClassVar[tuple[str, ...]]  # the log keys of what `update` returns; by default the metrics'
    scheduled: ClassVar[tuple[str, ...]] = ()  # the arguments that may be schedules, beside learning_rate
    # Numbers from 0 up that a model file keeps, with their keys in its "progress".
    saved_statistics: ClassVar[Mapping[str, str]] = {}
    keeps_unfinished_batch: ClassVar[bool] = False  # from one `learn` to the next, even across a reset
    masked: bool = False  # whether it obeys the env's action masks

    # What a family declares
    on_policy: ClassVar[bool] = False
    also_loadable: ClassVar[tuple[str, ...]] = ()  # what `load` takes beside the constructor's arguments
    # The methods that the loop calls, in which a subclass may change anything.
    hooks: ClassVar[tuple[str, ...]] = ("train", "update", "dump_logs", "_update_learning_rate")
    train: Callable[..., None]

    policy = setting()
    learning_rate = setting(validate_learning_rate)
    lr_schedule = schedule_setting()
    max_grad_norm = setting(checks.validate_number, exclusive_low=True)
    gamma = setting(checks.validate_number, 0, 1)
    stats_window_size = setting(checks.validate_int, 1)
    _stats_window_size = alias_setting("stats_window_size")
    tensorboard_log = setting(lambda _, directory: os.fspath(directory), optional=True)
    verbose = setting(lambda name, n: checks.validate_int(name, int(n) if isinstance(n, bool) else n))
    seed = setting(checks.validate_int, 0, 2**32 - 1, optional=True)
    budget = setting(checks.validate_int, 1, optional=True)
    env_id = setting(lambda _, name: str(name), optional=True)
    sde_sample_freq = setting(checks.validate_int, -1)
    use_sde = setting(checks.validate_bool, fixed=True)
    precision = setting(checks.validate_choice, PRECISIONS, fixed=True)
    normalize = setting(validate_mode, fixed=True)
    policy_class = setting(fixed=True)
    policy_kwargs = setting(validate_kwargs, fixed=True)
    observation_space = setting(fixed=True)
    action_space = setting(fixed=True)
    n_envs = setting(fixed=True)  # apart from `set_env`
    _constructor_call: dict[str, Any] | None = None
    _schedule_constants: Mapping[str, Any] = MappingProxyType({})  # See ScheduleSetting.
    _lacks_statistics = False  # as a file of SB3's does, if it was trained under VecNormalize
    _normalizer: Normalizer | None = None
    _loop: TrainingLoop | None = None  # while it trains
    _has_run_chunk = False  # whether a compiled loop has stepped the env since the latest run began
    _random: RandomStreams
    _route: RouteType
    ep_info_buffer: deque
    ep_success_buffer: deque

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "metrics_class" in vars(cls) and "logged" not in vars(cls):
            cls.logged = list_log_keys(cls.metrics_class)
        for base in cls.__mro__:
            if base is not BaseAlgorithm:
                overrides = [name for name, value in vars(base).items() if not is_original_function(value)]
                cls._refuse_unused_overrides(base.__name__, dict.fromkeys(overrides))

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        model = super().__new__(cls)
        model._constructor_call = user_attributes.describe_constructor_call(cls, args, kwargs)
        return model

    def _initialize(self, algorithm: type, arguments: dict[str, Any]) -> None:
        """Do the work of `algorithm`'s constructor. Each of its `arguments` becomes a validated setting."""
        policy, env = arguments["policy"], arguments["env"]
        self._collector: Collector | None = None
        self._loop = None
        super().__init__(policy, None, arguments["learning_rate"], device="cpu")
        for name in user_attributes.list_setting_names(algorithm):
            if name not in ("policy", "route"):
                setattr(self, name, arguments[name])
        base = self.policy_aliases["MlpPolicy"]
        if not (isinstance(self.policy_class, type) and issubclass(self.policy_class, base)):
            names = ", ".join(self.policy_aliases)
            raise ValueError(
                f"policy must be one of {names}, or a subclass of {base.__name__}, not {policy!r}"
            )
        self._requested_route = checks.validate_choice("route", arguments["route"], ROUTES)
        self._requested_device = arguments["device"]
        self._cache = Cache()
        self._saved_normalization: dict[str, Any] | None = None
        self._first_total = 0  # the timestep at which the run was planned to end when it began
        self._schedule_start = 0  # the timestep at which the progress remaining was 1
        self._just_loaded = self._normalizes_observations = False
        self._logger = make_logger(self.verbose)
        self._clear_episodes()

        source = env if isinstance(env, EnvSpaces) else convert_to_vec_env(env)
        self._spaces = EnvSpaces(source.observation_space, source.action_space, source.num_envs)
        self._actions = ActionLayout(source.action_space)
        if self.normalize:
            self._set_normalizer(Normalizer(*self._spaces[:2], rewards_only=self.normalize == "rewards"))
        mask_count = int(self._actions.choice_counts.sum()) if self.masked else 0
        self._layout = ObservationLayout(source.observation_space, n_masks=mask_count)
        self.observation_space, self.action_space = self._layout.space, source.action_space
        self.n_envs = source.num_envs
        if policy in ("MlpPolicy", "CnnPolicy") and self._layout.is_dict:
            raise ValueError(f"Dict observations need MultiInputPolicy, not {policy}")
        if isinstance(source, VecEnv):
            self._attach_env(source)
        else:
            self._update_layout()
        # Only an id describes an env completely: an object may have arguments and wrappers.
        self.env_id, self.budget = env if isinstance(env, str) else None, None
        if arguments.get("_init_setup_model", True):
            self._setup_model()
            if self.env is not None:
                self._validate_can_train()

    @classmethod
    def tuned(cls, env: AnyEnv, **overrides: Any) -> Self:
        """Return a model with our preset for `env`, whose `learn()` needs no argument."""
        settings = parse_schedules(get_preset(cls.name, get_env_id(env)) | overrides)
        budget = checks.validate_int("timesteps", settings.pop("timesteps"), 1)
        n_envs, game = settings.pop("n_envs", 1), env if isinstance(env, str) and is_game(env) else None
        if "n_envs" in overrides and not game:
            raise ValueError("n_envs is for an Atari game given by name; otherwise pass a vector env")
        model = cls(env=cls.make_atari_argument(game, n_envs) if game else env, **settings)
        model.budget, model.env_id = budget, game or model.env_id
        return model

    @override
    def _setup_model(self) -> None:
        self._setup_lr_schedule()
        self.set_random_seed(self.seed)
        # For the file. A script may change these dicts in place, for its next model.
        self._build_arguments = {"policy_kwargs": copy_data(self.policy_kwargs)}
        # With no seed of its own, it takes its weights and then a seed from the global generator.
        cpu = torch.device("cpu")
        own_seed = lock_global_generators() if self.seed is None else self._random.use_as_global(cpu)
        with own_seed, preserve_frozen_weights(self.policy_kwargs):
            options = self._get_policy_kwargs()
            spaces = self.observation_space, self._actions.space
            policy = self.policy_class(*spaces, self.lr_schedule, **options)
        if self.seed is None:
            self._random = RandomStreams(None)
        unshare_target(policy)
        needs_cpu = self._requested_route in ("compiled", "image") or self.precision == "bfloat16"
        on_cpu = self._requested_device == "auto" and needs_cpu
        self.device = choose_device(policy, "cpu" if on_cpu else self._requested_device)
        self._validate_policy(policy)
        self.policy = policy.to(self.device)
        self._original_structure = structure.describe_policy(self.policy)
        self._route = self._create_route()
        self._built = True
        if self.verbose:
            print(f"Using {self.device} device and the {self.route} route: {self.route_reason}")

    # The policy and its route

    @property
    def route(self) -> str:
        """Whether the network runs on the "compiled", the "image" or the "torch" route."""
        return self._get_route().name

    @property
    def route_reason(self) -> str:
        return self._get_route().reason

    @abstractmethod
    def _get_policy_kwargs(self) -> dict[str, Any]: ...

    @abstractmethod
    def _create_route(self) -> RouteType: ...

    def _get_route(self, for_training: bool = True) -> RouteType:
        """Return the route, after selecting it again if the user has changed anything that it reads."""
        route = self._route
        if not (
            route.policy is self.policy
            and route.layout is self._layout
            and route.acting_fingerprint.is_current()
            and (not for_training or route.training_fingerprint.is_current())
        ):
            with interrupts.defer_signals():
                self._validate_policy(self.policy)
                self._route, self.device = self._create_route(), self.policy.device
                if self._loop:
                    self._loop.is_dirty = True
                    self._loop.bind_kernels()
        return self._route

    def _validate_policy(self, policy: Any) -> None:
        base = self.policy_aliases["MlpPolicy"]
        if not isinstance(unwrap_compiled(policy), base):
            raise ValueError(f"the policy must be a {base.__name__}, not a {type(policy).__name__}")
        spaces = policy.observation_space, policy.action_space
        layout, actions = ObservationLayout(spaces[0]), ActionLayout(spaces[1])
        if not layout.matches(self._layout) or actions.space != self._actions.space:
            raise ValueError(
                f"the policy is for {spaces[0]} and {spaces[1]}, and the model for "
                f"{self.observation_space} and {self._actions.space}"
            )

    def _on_assignment(self, name: str, value: Any) -> None:
        """Apply or refuse a new `value` of the setting `name`, before it is stored."""
        if self._loop:
            self._loop.is_dirty = True
        if name == "policy":
            self._validate_policy(value)
        elif name == "learning_rate":
            self.lr_schedule = utils.FloatSchedule(value)
        elif name == "gamma" and self.normalizer:
            self.normalizer.settings["gamma"] = value
        elif name == "stats_window_size":
            self.ep_info_buffer = deque(self.ep_info_buffer, value)
            self.ep_success_buffer = deque(self.ep_success_buffer, value)
        elif name == "verbose" and not self._custom_logger:
            formats = self.logger.output_formats
            others = [output for output in formats if type(output) is not HumanOutputFormat]
            formats[:] = make_logger(value).output_formats + others
        elif name == "tensorboard_log" and self._loop:
            raise ValueError("tensorboard_log cannot be changed during learn")

    def _on_new_weights(self) -> None:
        """Invalidate state derived from the weights, after `load` or `set_parameters`."""

    @override
    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", "policy.optimizer", *(["normalizer"] if self.normalizer else [])], []

    @interrupts.defer_signals()
    @override
    def set_parameters(self, load_path_or_dict: Any, exact_match: bool = True, device: Any = "auto") -> None:
        """Load weights and optimiser state from a dict, one of our files, or one of SB3's."""
        values = load_path_or_dict
        if not isinstance(values, dict):
            values = parameters.read_parameters(values, self._layout)
        parameters.assign_parameters(self, values, exact_match)
        self._on_new_weights()

    # The env

    @classmethod
    def make_env_argument(cls, make_env: Callable[[], AnyEnv]) -> AnyEnv | Callable[[], AnyEnv]:
        """Return what this algorithm takes as its `env`, from a function that makes one."""
        return make_env()

    @classmethod
    def make_atari_argument(cls, game: str, n_envs: int, **options: Any) -> AnyEnv | Callable[[], AnyEnv]:
        """Return what this algorithm takes as its `env`, for `n_envs` copies of an Atari game."""
        return make_atari_vec(game, n_envs, **options)

    @interrupts.defer_signals()
    @override
    def set_env(self, env: AnyEnv, force_reset: bool = True) -> None:
        """Train on another env with the same spaces. The number of envs may differ."""
        if self._loop:
            raise ValueError("the env cannot be changed during learn: stop, call set_env, and learn again")
        if not force_reset and env is self.env:
            return
        if not force_reset:
            raise ValueError("force_reset=False needs the model's own env: another's observation is unknown")
        venv = convert_to_vec_env(env)
        if self._saved_normalization is not None:
            self._spaces.validate_env(venv := vec_normalize_state.wrap_env(self._saved_normalization, venv))
            vec_normalize_state.apply_state(self._saved_normalization, venv)
        self._attach_env(venv)
        self.env_id = env if isinstance(env, str) else None

    @override
    def set_random_seed(self, seed: int | None = None) -> None:
        """Seed the model and its env. The global generators are left alone."""
        if seed is not None:
            self.seed = seed
            self._random = RandomStreams(self.seed)
            if self.env is not None:
                self.env.seed(self.seed)
                self.action_space.seed(self.seed)

    @override
    def get_vec_normalize_env(self) -> VecNormalize | None:
        """Return the env's VecNormalize, or one with the saved statistics if the model has no env."""
        if (saved := self._saved_normalization) is None:
            return None if self.normalizer else self._vec_normalize_env
        return self._cache(vec_normalize_state.make_vec_normalize, saved, self._spaces)

    @property
    def normalizer(self) -> Normalizer | None:
        """The statistics and the action bounds of a model with `normalize`."""
        return self._normalizer

    def _set_normalizer(self, normalizer: Normalizer) -> None:
        normalizer.settings["gamma"] = self.gamma
        self._normalizer, self._actions = normalizer, ActionLayout(normalizer.policy_action_space)
        # A subclass's `train` passes this attribute to its replay buffer's `sample`, as SB3's does.
        self._vec_normalize_env = normalizer  # type: ignore[assignment]

    def normalize_obs(self, observation: Any) -> Any:
        """Return a raw observation as `predict` takes it. Only a VecNormalize in training changes it."""
        self._require_statistics()
        statistics = self.get_vec_normalize_env()
        return observation if statistics is None else statistics.normalize_obs(observation)

    def _require_statistics(self, advice: str = "") -> None:
        if self._lacks_statistics and self.get_vec_normalize_env() is None:
            raise ValueError(MISSING_STATISTICS_MESSAGE + advice)

    @property
    def _last_obs(self) -> Any:
        """The observation to act on next or, in a callback's `on_step`, the one just acted on, as in SB3."""
        if self._collector is None or self._needs_reset:
            return None
        return self._collector.get_last_obs(before_step=bool(self._loop and self._loop.is_in_step_callback))

    @_last_obs.setter
    def _last_obs(self, obs: Any) -> None:
        is_running = self._collector is not None and not self._needs_reset
        if obs is not None and is_running and not self._get_collector().external_use.was_env_used():
            raise ValueError("_last_obs can be set only to None, or after the env has been reset")
        self._needs_reset: bool = True

    def _attach_env(self, venv: VecEnv) -> None:
        self._spaces.validate_env(venv)
        self._collector = make_collector(
            venv, raw=not self.on_policy, n_masks=self._layout.n_masks, normalizer=self.normalizer
        )
        self._needs_reset = True
        self.env, self._saved_normalization = venv, None
        if not self.normalizer:
            self._vec_normalize_env = unwrap_vec_normalize(venv)
        vars(self)["n_envs"] = venv.num_envs
        self._update_layout()

    def _update_layout(self) -> None:
        """Select the layout of the network's inputs, which holds only floats if they are normalised."""
        saved, statistics = self._saved_normalization, self._vec_normalize_env
        was_normalized = bool(saved and saved["settings"]["norm_obs"])
        self._normalizes_observations = was_normalized or has_obs_statistics(statistics)
        layout = ObservationLayout(
            self._spaces.observation_space,
            normalized=self._normalizes_observations,
            n_masks=self._layout.n_masks,
        )
        if layout.dtypes != self._layout.dtypes:
            self._layout = layout

    def _get_collector(self) -> Collector:
        if self._collector is None:
            raise ValueError("the model has no env: pass env= to load, or call set_env")
        return self._collector

    def _is_collecting_from_env(self) -> bool:
        """Return False if `env`, or its `step`, has been assigned directly."""
        collector = self._collector
        return collector is not None and collector.venv is self.env and collector.sync_with_env()

    def _reset_env(self, timestep: int, keep_steps: bool) -> None:
        self._needs_reset = True  # until the reset has succeeded
        self._truncate_episodes(keep_steps)
        restart_env_checks(self.env)
        self._get_collector().reset(timestep)
        self._needs_reset = False

    def _reset_env_if_needed(self, restart: bool) -> None:
        """Reset the env before a run, unless that continues the episodes of the previous one."""
        if restart or self._needs_reset or self._get_collector().external_use.was_env_used():
            keep_steps = self.keeps_unfinished_batch and not self._needs_reset
            self._reset_env(0 if restart else self.num_timesteps, keep_steps)

    def _reset_env_during_run(self, was_used: bool) -> bool:
        """Reset the env if a callback has stepped it, or has cleared `_last_obs`. Return whether it did."""
        if needs_reset := was_used or self._needs_reset:
            self._reset_env(self.num_timesteps, keep_steps=True)
        return needs_reset

    @abstractmethod
    def _truncate_episodes(self, keep_steps: bool) -> None:
        """End the stored episodes before a reset. An unfinished rollout continues only with `keep_steps`."""

    def _has_partial_rollout(self) -> bool:
        return False

    # Starting a loop

    @abstractmethod
    @override
    def learn(
        self,
        total_timesteps: int | None = None,
        callback: MaybeCallback = None,
        log_interval: int | None = 1,
        tb_log_name: str = "run",
        reset_num_timesteps: bool | None = None,
        progress_bar: bool = False,
    ) -> Self:
        """Call `_learn`. Each algorithm has SB3's defaults for it."""

    def _learn(self, *arguments: Any) -> bool:
        """Train with these fields of LearnArguments. Return False if a callback has stopped the run."""
        with _protect_from_interrupts():
            inputs = self._make_loop_inputs(self._resolve_arguments(LearnArguments(*arguments)))
            return self._create_loop(inputs).learn()

    @override
    @original_hook
    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        tb_log_name: str = "run",
        progress_bar: bool = False,
    ) -> tuple[int, BaseCallback]:
        """Start a run for a script that has its own loop. Return its last timestep and its one callback."""
        fields = total_timesteps, callback, None, tb_log_name, reset_num_timesteps, progress_bar
        with _protect_from_interrupts():
            arguments = self._resolve_arguments(LearnArguments(*fields))
            root = combine_callbacks(callback, ProgressBar() if progress_bar else None) or CallbackList([])
            self._get_route()
            with self._use_training_context():
                self._start_run(arguments)
            self._get_collector().external_use.record_state()
        root.init_callback(self)
        return arguments.total_timesteps or 0, root

    def _collect_rollouts(
        self, env: VecEnv, arguments: LearnArguments, length: TrainFreq, learning_starts: int
    ) -> RolloutReturn:
        if env is not self.env:
            raise ValueError(f"env must be the model's own, not {env!r}: call set_env, and pass get_env()")
        with _protect_from_interrupts():
            arguments = self._resolve_arguments(arguments._replace(total_timesteps=0))
            return self._create_loop(self._make_loop_inputs(arguments)).collect_rollouts(
                length, learning_starts
            )

    def _create_loop(self, inputs: LoopInputs) -> TrainingLoop:
        return type(self).loop_class(self, inputs)

    def _make_loop_inputs(self, arguments: LearnArguments) -> LoopInputs:
        self._get_route()
        return LoopInputs(self._get_collector(), self._actions, self._cache, arguments)

    def _resolve_arguments(self, arguments: LearnArguments) -> LearnArguments:
        """Validate the model and `arguments`, and return those with their defaults filled in."""
        if self._loop:
            raise ValueError("the model is training already: a callback cannot start another run of it")
        if self.env is None:
            raise ValueError("the model has no env: pass env= to load, or call set_env")
        expire_large_arrays()  # Compiled code may hold a global array that has since changed in place.
        if not self._is_collecting_from_env():
            self.set_env(self.env)
        self._validate_can_train()
        if checks.validate_bool("use_masking", arguments.use_masking):
            if not self.masked:
                raise ValueError(f"use_masking=True needs MaskablePPO, not {self.name}")
            require_masks(self.env)
        if (log_interval := arguments.log_interval) is not None:
            log_interval = checks.validate_int("log_interval", log_interval, 1)
        step_count, restart = self._resolve_run_length(
            arguments.total_timesteps, arguments.reset_num_timesteps
        )
        stop_timestep = step_count + (0 if restart else self.num_timesteps)
        return arguments._replace(
            total_timesteps=stop_timestep, log_interval=log_interval, reset_num_timesteps=restart
        )

    def _resolve_run_length(self, step_count: float | None, restart: bool | None) -> tuple[int, bool | None]:
        """Return the number of steps to take, and whether they start a new run.

        That is None if they extend a loaded model's finished run, which then gets whole schedules, as in SB3.
        """
        remaining_count = self._total_timesteps - self.num_timesteps
        if step_count is None and remaining_count > 0 and not restart:
            return remaining_count, False
        if step_count is None and self.budget is None:
            raise ValueError("learn needs total_timesteps: only a tuned or unfinished model knows its own")
        step_count = (
            UNLIMITED if step_count == math.inf else self.budget if step_count is None else step_count
        )
        if restart is None and (remaining_count > 0 or not self._just_loaded):
            restart = not self._just_loaded
        return checks.validate_int("total_timesteps", step_count), None if restart is None else bool(restart)

    def _validate_can_train(self) -> None:
        """Refuse settings that conflict with each other or with the env, before anything changes."""
        for name in ("lr_schedule", *self.scheduled):
            schedules.require_schedule(getattr(self, name))
        self._refuse_unused_overrides("the model", vars(self))
        self._require_statistics(". To train with new statistics, wrap the env in VecNormalize")

    @classmethod
    def _refuse_unused_overrides(cls, owner: str, attributes: Mapping[str, object]) -> None:
        if names := attributes.keys() & (NEVER_CALLED_ON_POLICY if cls.on_policy else NEVER_CALLED):
            raise TypeError(f"{owner} overrides {sorted(names)}, which this {cls.__name__} would never call")

    @contextlib.contextmanager
    def _use_training_context(self) -> Iterator[None]:
        """Give the global generators the model's states, and limit BLAS to torch's thread count."""
        with self._random.use_as_global(self.device), self._route.limit_blas_threads():
            yield

    def _start_run(self, arguments: LearnArguments) -> None:
        """Reset the env and the counters if the resolved `arguments` ask for that, and open the log."""
        restart, stop_timestep = bool(arguments.reset_num_timesteps), arguments.total_timesteps or 0
        self._reset_env_if_needed(restart)
        if restart:
            self._reset_counters()
        elif arguments.reset_num_timesteps is None:
            self._schedule_start = self.num_timesteps
        self._total_timesteps = max(self._total_timesteps, stop_timestep)
        self._first_total = self._first_total or stop_timestep
        self._just_loaded = self._has_run_chunk = False
        if self.tensorboard_log is not None and not self._custom_logger:
            self.logger.close()
            self._logger = utils.configure_logger(
                self.verbose, self.tensorboard_log, arguments.tb_log_name, restart
            )
        self.start_time, self._num_timesteps_at_start = time.time_ns(), self.num_timesteps

    def _on_run_start(self) -> None:
        """Prepare the model for `learn`, after the callbacks' `on_training_start`."""

    def _reset_counters(self) -> None:
        self.num_timesteps = self._total_timesteps = self._first_total = self._schedule_start = 0
        self._clear_episodes()

    def _clear_episodes(self) -> None:
        self._episode_num = 0
        self.ep_info_buffer, self.ep_success_buffer = (deque(maxlen=self.stats_window_size) for _ in range(2))

    @property
    def used_compiled_loop(self) -> bool:
        """Whether a compiled loop has stepped the env since the latest run began."""
        return self._has_run_chunk

    # Updates and schedules

    def _get_updater(self) -> Updater:
        function = getattr(self.update_function, "__func__", self.update_function)  # if not a staticmethod
        return self._cache(
            Updater, self._route, function, type(self), self.settings_class, self.metrics_class
        )

    def _call_update_function(self, inputs: tuple[Any, ...], **settings: float) -> list[float]:
        """Run it on `inputs`, which end with the batch, and return its metrics.

        `settings` replace the model's attributes of those names.
        """
        updater = self._get_updater()
        updater.write_settings(self, updater.schedule_values | settings)
        updater.bind_update(len(inputs[-1].obs), *inputs)()
        return updater.metric_values.tolist()

    def _train_on_request(self, run_updates: Callable[[], Metrics | None]) -> None:
        """Do the work of a call of `train`, from a script or from a subclass's override."""
        with interrupts.defer_signals(), self._random.use_as_global(self.policy.device):
            if loop := self._loop:
                loop.refresh()
                loop.apply_schedules()
                loop.metrics = run_updates() or loop.metrics
            else:
                self._get_route()
                self._apply_schedules()
                if metrics := run_updates():
                    self._record_metrics(metrics)
        self._record_progress()

    def _has_schedules(self) -> bool:
        """Return whether `_apply_schedules` can give new values although no setting has been assigned."""
        return not schedules.is_constant(self.lr_schedule) or bool(self._get_updater().varying_names)

    def _apply_schedules(self) -> None:
        self._update_learning_rate(self.policy.optimizer)
        self._load_update_settings()

    def _load_update_settings(self) -> None:
        """Copy the optimiser's and the model's settings into the records that an update reads."""
        self._route.optimizer.load_settings(self.max_grad_norm)
        self._get_updater().apply_schedules(self, self._current_progress_remaining)

    @override
    def _update_current_progress_remaining(self, num_timesteps: int, total_timesteps: int) -> None:
        self._current_progress_remaining = self._compute_progress_remaining(num_timesteps, total_timesteps)

    def _compute_progress_remaining(self, timestep: int, total_timesteps: int) -> float:
        """Return a number from 1 to 0. SB3's is negative once the last rollout overshoots the total."""
        remaining_count, length = total_timesteps - timestep, total_timesteps - self._schedule_start
        if remaining_count <= 0:
            return float(total_timesteps == 0)
        return remaining_count / max(length, remaining_count)

    @override
    @original_hook
    def _update_learning_rate(self, optimizers: list[torch.optim.Optimizer] | torch.optim.Optimizer) -> None:
        rate = self.lr_schedule(self._current_progress_remaining)
        if not 0 <= rate <= 1e30:
            raise ValueError(f"the learning rate's schedule gave {rate} at step {self.num_timesteps}")
        for optimizer in optimizers if isinstance(optimizers, list) else [optimizers]:
            utils.update_learning_rate(optimizer, rate)
        # Our own `train` logs it with the loss.
        if self._loop and self._loop.is_dirty and not is_original_hook(self.train):
            self.logger.record("train/learning_rate", rate)

    # The log

    def _record_progress(self) -> None:
        """Bring the algorithm's log keys up to date, before a callback or `dump_logs` reads them."""
        if (loop := self._loop) and loop.metrics:
            self._record_metrics(loop.metrics)
            loop.metrics = None

    def _record_metrics(self, metrics: Metrics) -> None:
        self._logger.record("train/learning_rate", self.policy.optimizer.param_groups[0]["lr"])
        self._logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        for key, value in metrics.items():
            self._logger.record(key, value)

    @override
    @original_hook
    def dump_logs(self, iteration: int = 0) -> None:
        self._record_progress()
        if has_log_readers(self._logger):
            record_run_statistics(self, iteration)
        self._logger.dump(step=self.num_timesteps)

    # Files and copies. docs/files.md describes the format.

    @override
    def save(
        self, path: Any, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None
    ) -> None:
        """Write all that `learn` needs to continue.

        `exclude` takes "replay_buffer", your own attributes, and assignable settings, which then load as
        their defaults. A save during `learn`, such as a checkpoint, leaves the replay buffer out unless it
        is in `include`, or in the file that the save replaces.
        """
        default_exclusions = {*self._excluded_save_params()} - {"policy"}
        if not self._loop or (not self.on_policy and model_file.contains_replay(path)):
            default_exclusions -= {"replay_buffer"}
        excluded = user_attributes.resolve_excluded_names(
            self, set(exclude or ()), set(include or ()), default_exclusions
        )
        vec_normalize = None if self.normalizer else self._vec_normalize_env
        episodes = {
            key: [] if name in excluded else list(getattr(self, name))
            for key, name in (("infos", "ep_info_buffer"), ("successes", "ep_success_buffer"))
        }
        settings = self._get_settings() | {
            name: schedules.encode_schedule(self, name) for name in self.scheduled
        }
        settings["learning_rate"] = schedules.encode_schedule(self, "lr_schedule")
        defaults = user_attributes.get_setting_defaults(type(self))
        settings |= {
            name: defaults[name] for name in settings.keys() & excluded if is_assignable(type(self), name)
        }
        fields = {
            "algorithm": self.name,
            "env_id": self.env_id,
            "spaces": (self._spaces.observation_space, self._spaces.action_space, self.n_envs),
            "settings": settings,
            "budget": self.budget,
            "counters": model_file.get_counters(self, COUNTER_KEYS),
            "schedule_start": self._schedule_start,
            "episodes": {"count": self._episode_num, **episodes},
            "changes": structure.find_changes(self.policy, self._original_structure),
            "random": self._random.get_state(),
            "normalization": vec_normalize_state.get_state(vec_normalize)
            if vec_normalize
            else self._saved_normalization,
            "normalizer": self.normalizer.state_dict() if self.normalizer else None,
            "lacks_statistics": self._lacks_statistics,
        }
        fields |= user_attributes.make_file_fields(self, self._constructor_call, excluded)
        model_file.write_model_file(path, self.policy, fields | self._get_file_fields(excluded))

    @classmethod
    @override
    def load(
        cls,
        path: Any,
        env: AnyEnv | None = None,
        device: str | torch.device = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        *,
        vec_normalize: PathOrFile | None = None,
        **overrides: Any,
    ) -> Self:
        """Read a model, ours or SB3's, whose next `learn` continues the run. No code in the file is run.

        Keywords replace the saved settings. `vec_normalize` is a file that `VecNormalize.save` has written.
        """
        if not force_reset:
            raise ValueError("force_reset=False is not possible: a model file does not hold the env's state")
        if print_system_info:
            utils.get_system_info()
        return load_model(cls, path, env, device, custom_objects or {}, vec_normalize, overrides)

    def _get_settings(self) -> dict[str, Any]:
        """Return the constructor's arguments that would give this model."""
        replacements = {"policy": self.policy_class, "learning_rate": self.lr_schedule}
        replacements |= {"route": self._requested_route, **self._build_arguments}
        names = user_attributes.list_setting_names(type(self))
        return {name: replacements[name] if name in replacements else getattr(self, name) for name in names}

    def _restore_state(
        self, file: ModelReader, overrides: dict[str, Any], vec_normalize: PathOrFile | None
    ) -> None:
        """Restore the counters, random state and statistics. `overrides` are the keywords of `load`."""
        with file.read_field("counters") as counters:
            model_file.set_counters(self, COUNTER_KEYS, counters)
        with file.read_field("schedule_start", 0) as schedule_start:
            self._schedule_start = checks.validate_int("schedule_start", schedule_start)
        with file.read_field("episodes") as episodes:
            model_file.validate_episodes(episodes)
            self._episode_num = int(episodes["count"])
            self.ep_info_buffer.extend(episodes["infos"])
            self.ep_success_buffer.extend(episodes["successes"])
        # An unseeded model draws anew, or every process that serves it would take the same actions.
        if self.seed is not None and overrides.get("seed") is None and not file.is_sb3_file:
            with file.read_field("random") as state:
                self._random.set_state(state)
        with file.read_field("normalization") as self._saved_normalization:
            vec_normalize_state.validate_state(self._saved_normalization)
        if vec_normalize is not None:
            self._saved_normalization = read_vec_normalize(vec_normalize)
        with file.read_field("lacks_statistics", False) as lacks_statistics:
            self._lacks_statistics = checks.validate_bool("lacks_statistics", lacks_statistics)
        if restored := read_normalizer(
            file, self.normalize, self._spaces, self._saved_normalization, self._lacks_statistics
        ):
            normalizer, vars(self)["normalize"] = restored
            self._set_normalizer(normalizer)
            self.policy.action_space = self._actions.space
            self._saved_normalization, self._lacks_statistics = None, False
        self._just_loaded = True
        self._update_layout()
        self._update_current_progress_remaining(self.num_timesteps, self._total_timesteps)
        self._on_new_weights()

    def _get_file_fields(self, excluded: set[str]) -> dict[str, Any]:
        """Return the fields of a model file that only some algorithms have."""
        statistics = {key: getattr(self, name) for name, key in self.saved_statistics.items()}
        return {"progress": statistics} if statistics else {}

    def _restore_file_fields(self, file: ArchiveReader, overrides: dict[str, Any]) -> None:
        """Restore those of `_get_file_fields`. They must not undo `overrides`, the keywords of `load`."""
        for name, key in self.saved_statistics.items():
            with file.read_field("progress") as progress:
                if isinstance(getattr(self, name), int):
                    setattr(self, name, checks.validate_int(key, progress[key]))
                else:
                    setattr(self, name, checks.validate_number(key, progress[key], 0, 1e38))
        self.policy.optimizer.param_groups[0].update(self._get_optimizer_overrides(overrides))

    def _get_optimizer_overrides(self, changed_settings: Collection[str]) -> dict[str, Any]:
        """Return the optimiser's options that follow from settings which `load` has replaced."""
        return {}

    def to_sb3(self) -> Any:
        """Return SB3's model of this algorithm, with copies of the weights, optimiser and counters."""
        scheduled = {name: schedule for name in self.scheduled if (schedule := getattr(self, name))}
        fallback = 0.2  # SB3's default clip range
        return self._convert_to_sb3(
            **{name: get_exportable_schedule(schedule, fallback) for name, schedule in scheduled.items()}
        )

    def _convert_to_sb3(self, **overrides: Any) -> Any:
        changes = structure.find_changes(self.policy, self._original_structure)
        self._require_statistics()
        return convert_to_sb3(self, self._spaces, self._sb3_class, self._get_settings() | overrides, changes)

    def __getstate__(self) -> dict[str, Any]:
        """Leave out of a copy all that holds views of other arrays. `__setstate__` builds it again."""
        state = vars(self) | dict.fromkeys(("_collector", "_route", "_loop"))
        # A copy of a VecNormalize leaves out the env inside it.
        return state | {"_inner_env": self.env.venv} if isinstance(self.env, VecNormalize) else state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        inner_env = vars(self).pop("_inner_env", None)
        if isinstance(self.env, VecNormalize) and self.env.venv is None:
            self.env.set_venv(inner_env)
        if self.seed is None:
            self._random = RandomStreams(None)
        self._route = self._create_route()
        if self.env is not None:
            self._attach_env(self.env)


@contextlib.contextmanager
def _protect_from_interrupts() -> Iterator[None]:
    """Defer signals, and restore the gradient mode, which an interrupted `no_grad` would leave off."""
    with interrupts.defer_signals(), torch.set_grad_enabled(torch.is_grad_enabled()):
        yield
