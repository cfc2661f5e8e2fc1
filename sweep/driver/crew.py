from sweep.driver.executor import Executor as Crew

__all__ = ["Crew"]
