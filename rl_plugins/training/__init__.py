"""What the algorithms share: the base class, callbacks, model files, presets and A3C's workers."""
