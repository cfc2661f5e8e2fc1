from sweep.driver.options import PATIENCE_SECONDS
from sweep.driver.options import WorkerOptions as Fleet

__all__ = ["PATIENCE_SECONDS", "Fleet"]
