"""The settings of training. `sweep.engine.trainer` carries them out on a worker."""
