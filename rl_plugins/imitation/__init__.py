"""Learning from an expert: demonstrations, cloning and inverse RL."""
