"""The advice for each kind of finding, by algorithm family. The key "" is the default."""

from rl_plugins.report.curves import Log

LOWER_RATE = "a learning_rate a third as large"
FEEDBACK = "The critic's errors grow through its own bootstrapped targets."
COLLAPSE = "Unless one action really is best everywhere,"
KEEP_BEST = "`--eval-every` keeps the best model."
CHECK_ENV = "Run `rl-plugins check` on the env. If that finds nothing, train for longer, or try"
TRAIN_LONGER = "If the run is short, train for longer. Otherwise try a larger learning_rate"
MAXIMIZATION = "Maximising over noisy estimates causes this."
ADVICE = {
    "crashed": {"": "Fix the cause, and continue with `rl-plugins train --resume`."},
    "diverging": {
        "DQN": f"{FEEDBACK} Try a larger target_update_interval, double=True, {LOWER_RATE} or a smaller "
        "gamma.",
        "SAC": f"{FEEDBACK} Try a smaller tau, {LOWER_RATE} or a smaller gamma.",
        "": f"{FEEDBACK} Try {LOWER_RATE}, or a smaller gamma.",
    },
    "policy collapsed": {
        "DQN": f"{COLLAPSE} its values no longer distinguish states. Try {LOWER_RATE}, a larger "
        "exploration_fraction or a smaller target_update_interval.",
        "PPO": f"{COLLAPSE} it has stopped exploring and will not recover. Start again with {LOWER_RATE}, "
        "ent_coef=0.01 or target_kl=0.02.",
        "A2C": f"{COLLAPSE} it has stopped exploring and will not recover. Start again with {LOWER_RATE}, "
        "or ent_coef=0.01.",
        "": f"{COLLAPSE} it has stopped exploring. Start again with {LOWER_RATE}.",
    },
    "return fell": {
        "DQN": f"Try {LOWER_RATE}, a larger buffer_size or double=True. {KEEP_BEST}",
        "PPO": f"Its updates are too large. Try {LOWER_RATE}, or target_kl=0.02. {KEEP_BEST}",
        "": f"Try {LOWER_RATE}, or one that decays to 0. {KEEP_BEST}",
    },
    "no progress": {
        "DQN": f"{CHECK_ENV} a smaller target_update_interval and a learning_rate of 0.001.",
        "": f"{CHECK_ENV} a learning_rate three times as large, and one a third as large.",
    },
    "not learning": {
        "DQN": f"{TRAIN_LONGER}, or a smaller target_update_interval: values propagate one step at each "
        "update of the target network.",
        "SAC": f"{TRAIN_LONGER} or tau.",
        "": f"{TRAIN_LONGER} or vf_coef.",
    },
    "overestimation": {
        "DQN": f"{MAXIMIZATION} Try double=True, a larger buffer_size or {LOWER_RATE}.",
        "SAC": f"{MAXIMIZATION} Try twin critics (TD3 or SAC), a larger buffer_size or {LOWER_RATE}.",
        "": "Its values lag behind a policy that got worse, or episodes end in a way that no observation "
        "predicts, as when a time limit is reported as termination. `rl-plugins check` looks for that.",
    },
    "idle baseline": {
        "": "It does not distinguish good states from bad ones. Either it is constant, or the critic has "
        "learnt only the mean, or the returns are noise that no observation predicts."
    },
}


def get_advice(kind: str, log: Log) -> str:
    return ADVICE[kind].get(log.algorithm, ADVICE[kind][""])
