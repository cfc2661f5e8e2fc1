"""The training stage: models side by side, each kept in the store under a name made of what went into it."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import polars as pl

from sweep.driver.executor import Executor
from sweep.driver.progress import Progress
from sweep.driver.queues import Queue
from sweep.driver.recorder import Recorder
from sweep.driver.stages import Stages
from sweep.engine.messages import Failure, Lane, Task, Trained, TrainTask
from sweep.errors import InputError, describe
from sweep.planning.study import Study
from sweep.planning.training import Training
from sweep.settings import whole_levels
from sweep.store.checksums import header_metadata
from sweep.store.parts import scan
from sweep.store.stored_images import read_images
from sweep.store.writer import Writer


def restore_curves(study: Study, writer: Writer) -> None:
    """Takes the learning curves that a damaged file took with it from the copies beside the weights."""
    layout = writer.layout
    stored = set(scan(layout, "learning_curves").select("training_id").collect().to_series())
    for key in {each.key for each in study.trainings.values() if not each.model.pending} - stored:
        curve = json.loads(header_metadata(layout.read_intact(layout.weights(key))).get("curve", "[]"))
        writer.add({"learning_curves": [{"training_id": key, **row} for row in curve]})


@dataclass
class TrainingStage:
    """Trains models on the workers, and stores their weights and learning curves."""

    _study: Study
    _writer: Writer
    _executor: Executor
    _recorder: Recorder
    _progress: Progress
    _running: dict[str, Training] = field(default_factory=dict)  # by key
    _samples: dict[Training, pl.DataFrame] = field(default_factory=dict)

    def run(self, trainings: Sequence[Training]) -> None:
        """Trains them. A model that fails stays pending, with the reason, and its cells become errors."""
        by_key: dict[str, Training] = {}
        for training in trainings:
            if needed := training.waits_for():
                self._fail(training, f"it needs {needed.name}, and {needed.pending}")
            elif not training.attack or self._make_samples(training):
                by_key[training.key] = training
        passes = {key: each.settings.epochs * each.image_count for key, each in by_key.items()}
        # The longest first, so that the workers end together.
        order = sorted(by_key, key=lambda key: -passes[key] * (by_key[key].model.card.depth or 1))
        tasks: Iterator[Task | Failure] = (self._task(key, by_key[key]) for key in order)
        queue = Queue(Lane(), tasks, len(order), self._keep, sum(passes.values()))
        self._progress.counting(len(order), "models", "images")
        self._executor.run("training", [queue], tasks=len(order))
        self._study.match_store(self._writer.layout)

    def _make_samples(self, training: Training) -> bool:
        """Attacks training images. The samples are cells like any other, so they are stored and resumed."""
        stages = Stages(training.sample_axes(), self._writer, self._executor, self._recorder)
        errors = self._recorder.errors
        self._progress.counting(0, "samples", "queries")
        try:
            grid, missing = stages.plan()
        except InputError as error:
            self._fail(training, f"no samples can be made: {error}")
            return False
        stages.classify_for(grid.cells[missing["row"]])
        self._progress.counting(len(grid.cells), "samples", "queries", done=len(grid.cells) - len(missing))
        stages.attack(missing, f"making samples for {training.model.name}")
        attacked = scan(self._writer.layout, "results").filter(status="ok").select("task_id").collect()
        self._samples[training] = samples = grid.cells.join(attacked, "task_id", "semi", maintain_order="left")
        if is_short := self._recorder.errors > errors or samples.is_empty():
            self._fail(training, "some of its samples could not be made")
        return not is_short

    def _task(self, key: str, training: Training) -> TrainTask | Failure:
        self._running[key] = training
        try:
            images, labels = self._images(training)
        except Exception as error:  # They were readable when the job was planned.
            return Failure(key, describe(error))
        initial, defense = training.model.initial, training.defense
        return TrainTask(
            *(key, initial.pickled(initial.card.shape, "logits"), images, labels, training.settings),
            adversary=(whole_levels(defense.eps), defense.steps) if defense and defense.form == "madry" else None,
            keeps_statistics=training.attack is not None,
        )

    def _images(self, training: Training) -> tuple[np.ndarray, np.ndarray]:
        shape, samples = training.model.card.shape, self._samples.get(training)
        entries = training.images if samples is None else samples["image_index"].to_list()
        images = np.empty((len(entries) * (1 if samples is None else 2), *shape), dtype=np.uint8)
        for row, entry in enumerate(entries):
            images[row] = training.dataset.clean_image(training.model, entry)
        if samples is not None:
            stored = dict(read_images(self._writer.layout, "adversarial_images", samples["attack_id"]))
            images[len(entries) :] = [stored[attack_id].transpose(2, 0, 1) for attack_id in samples["attack_id"]]
        return images, np.resize(training.dataset.labels[training.model.name][entries], len(images))

    def _keep(self, result: Trained | Failure) -> None:
        training = self._running.pop(result.key)
        if isinstance(result, Failure):
            self._fail(training, result.message)
            self._progress.failed += 1
            return
        writer, key = self._writer, result.key
        # The curve goes first, so that no weights are without one; a run killed just after it has stored it already.
        if scan(writer.layout, "learning_curves").filter(training_id=key).collect().is_empty():
            writer.add({"learning_curves": [{"training_id": key, **row} for row in result.curve]})
            writer.flush()
        writer.keep_weights(key, training.model.checkpoint(result.weights), result.curve)
        self._progress.done += 1

    def _fail(self, training: Training, message: str) -> None:
        training.model.pending = f"its training failed: {message}"
        self._recorder.error("train", message, model=training.model.name)
