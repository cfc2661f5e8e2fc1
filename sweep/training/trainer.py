from sweep.engine.trainer import Trainer

__all__ = ["Trainer"]
