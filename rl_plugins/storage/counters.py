"""The counters that every model file holds."""

# The key in the file's "counters" field, by the model's attribute.
COUNTER_KEYS = {
    "num_timesteps": "num_timesteps",
    "_n_updates": "n_updates",
    "_total_timesteps": "total_timesteps",
    "_first_total": "first_total",
}
