"""File formats: ours, which are versioned, atomic and free of pickle, and SB3's."""
