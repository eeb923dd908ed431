"""The base class, the loop and the replay storage of the algorithms that learn from a replay buffer."""
