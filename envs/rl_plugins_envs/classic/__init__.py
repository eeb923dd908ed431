"""The classic control tasks as compiled envs, with the same dynamics and constants as Gymnasium's."""
