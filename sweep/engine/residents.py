from sweep.engine.model_cache import ModelCache as Residents

__all__ = ["Residents"]
