"""The keys of a job file. An attack's or defense's own settings are checked by `sweep.job.methods`."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from sweep.errors import unknown
from sweep.images.arrays import MOST_BANDS

LARGEST_SIDE = 4096


def _listed(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


Listed = BeforeValidator(_listed)
Name = Annotated[str, Field(min_length=1, max_length=200)]
Names = Annotated[list[Name], Listed, Field(min_length=1)]
Repeats = Annotated[int, Field(ge=1, le=100_000)]
Size = Annotated[list[Annotated[int, Field(ge=1, le=LARGEST_SIDE)]], Listed, Field(min_length=1, max_length=2)]
Class = int | str
Target = Class | dict[str, Class]


class Block(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, given: Any) -> Any:
        if isinstance(given, dict) and cls.model_config["extra"] == "forbid":
            for key in given:
                if key not in cls.model_fields:
                    raise ValueError(str(unknown("key", key, cls.model_fields)))
        return given


class SourceBlock(Block):
    path: str | None = None
    array: Any = Field(None, description="from Python, in place of `path`: an array, a tensor or a torch Dataset")
    labels: Any = Field(
        None, description="a CSV for the folder at `path` that lies elsewhere; or the labels of `array`"
    )
    split: Name | None = Field(None, description='of CIFAR ("test" or "train") or of a Parquet folder')
    name: Name | None = Field(None, description="the `dataset` column; by default the path's stem")
    classes: Annotated[list[Class], Listed, Field(min_length=1)] | None = Field(None, description="only these classes")
    count: int | None = Field(None, ge=1, description="how many to take, balanced by class")

    @model_validator(mode="after")
    def _refuse_two_sources(self) -> "SourceBlock":
        if self.array is not None and (self.path or self.split):
            raise ValueError("array takes the place of path, and has no split")
        if self.array is None and self.labels is not None and not (isinstance(self.labels, str) and self.labels):
            raise ValueError("labels must be the path of a CSV file")
        return self


class TrainImagesBlock(SourceBlock):
    path: str | None = Field(None, min_length=1, description='by default that of [images], with the split "train"')


class ImagesBlock(SourceBlock):
    path: str | None = Field(
        None, min_length=1, description="a folder, a CSV manifest, an .npz, a .parquet or a CIFAR archive"
    )
    select: Literal["all", "correct-on-all"] = Field("all", description="which images are eligible")
    select_models: Names | None = Field(None, description="names or tags that must be correct; by default all")
    min_confidence: float | None = Field(None, ge=0, le=1, description="the confidence that counts as correct")
    accuracy: bool = Field(False, description="also measure clean accuracy on the whole set")
    size: Size | None = Field(None, description="a side or [height, width]; by default each model's own")
    fit: Literal["published", "crop", "squash"] = Field(
        "published", description="how an image of another size is resized"
    )

    @model_validator(mode="after")
    def _refuse_idle_keys(self) -> "ImagesBlock":
        if self.path is None and self.array is None:
            raise ValueError("path is required")
        for key in ("select_models", "min_confidence"):
            if self.select == "all" and getattr(self, key) is not None:
                raise ValueError(f'{key} needs select = "correct-on-all"')
        return self


class ModelBlock(Block):
    name: Name = Field(
        description="a zoo name, timm/<model>, hf/<model>, or any label once `arch` or `factory` is given"
    )
    arch: Name | None = Field(None, description="the zoo, timm or hf architecture")
    factory: str | None = Field(None, description="file.py:function, returning an nn.Module that gives logits")
    module: Any = Field(None, description="from Python, in place of `factory`: an nn.Module that gives logits")
    args: dict[str, Any] = Field({}, description="keyword arguments for the factory")
    weights: str | None = Field(None, description="a checkpoint: torch.save's format, or .safetensors")
    weights_prefix: str | None = Field(None, description='where it holds several sets of weights: which, as in "ema."')
    output: str | int | None = Field(None, description="where it returns several tensors: the logits' key or position")
    train: dict[str, Any] | None = Field(None, description="train it on [train_images]; {} is paper 2's recipe")
    classes: list[str] | str | None = Field(None, description='class names: a list, a file, or "folders"')
    size: Size | None = Field(None, description="a side or [height, width]")
    channels: int | None = Field(None, ge=1, le=MOST_BANDS, description="by default those of the first convolution")
    mean: Annotated[list[float], Listed] | None = Field(None, description="subtracted from [0, 1] pixels")
    std: Annotated[list[Annotated[float, Field(gt=0)]], Listed] | None = Field(None, description="divides the result")
    tags: Annotated[list[Name], Listed] = Field([], description="labels by which attacks and defenses choose models")
    helper: bool = Field(False, description="only a surrogate or observer: not attacked, and no part of `select`")
    head: Name | None = Field(None, description="the last linear layer, for `activations`; by default it is found")
    family: Name | None = Field(None, description="for reports")
    depth: int | None = Field(None, ge=1, le=10**6, description="for reports")
    group: Name | None = Field(None, description="for reports")
    check_accuracy: bool = Field(True, description="stop if clean accuracy is near chance")
    backend: Literal["auto", "torch"] = Field("auto", description='"torch" runs every query on the module as given')

    @property
    def is_own_code(self) -> bool:
        return bool(self.factory) or self.module is not None

    @model_validator(mode="after")
    def _refuse_contradictions(self) -> "ModelBlock":
        if sum(each is not None for each in (self.arch, self.factory, self.module)) > 1:
            raise ValueError("give only one of arch, factory and module")
        if self.args and not self.factory:
            raise ValueError("args needs a factory")
        if self.weights_prefix is not None and self.weights is None:
            raise ValueError("weights_prefix needs weights")
        if self.factory is not None and not self.factory.rpartition(":")[0]:
            raise ValueError('factory must look like "nets.py:build"')
        if (self.mean is None) != (self.std is None):
            raise ValueError("give both mean and std, or neither")
        if self.mean and max(self.mean) > 1:
            raise ValueError("mean applies to pixels in [0, 1]; divide mean and std by 255")
        return self


class MethodBlock(Block):
    model_config = ConfigDict(extra="allow")

    name: Name
    factory: str | type | None = Field(
        None, description="a method of your own: file.py:Class or, from Python, the class"
    )
    models: Names | None = Field(None, description="names or tags; by default all")
    repeats: Repeats | None = Field(None, description="by default the job's")


class AttackBlock(MethodBlock):
    label: Name | None = Field(None, description="its name in tables and figures; no part of a cell's id")
    outside: str | None = Field(None, description="file.py:function, around an attack of another library")
    black_box: bool = Field(False, description="with `outside`: the function uses no gradient")
    target: Annotated[list[Target], Listed, Field(min_length=1)] | None = Field(
        None, description='"random", "manifest", a class, or a table from label to class; absent is untargeted'
    )
    tau: Annotated[list[Annotated[float, Field(gt=0, lt=1)]], Listed, Field(min_length=1)] | None = Field(
        None, description="success also needs this much confidence"
    )
    precision: Annotated[list[Literal["auto", "float32", "float16", "bfloat16"]], Listed, Field(min_length=1)] = Field(
        ["auto"], description="what the search runs in; verdicts are always in float32"
    )


class DefenseBlock(MethodBlock):
    label: Name | None = Field(None, description="its name in tables and figures; no part of a cell's id")
    attacks: Names | None = Field(None, description="attack names; by default all")
    adaptive: Annotated[list[bool], Listed, Field(min_length=1)] = Field(
        [False], description="true: the attack runs through the defense"
    )


class ProbeBlock(MethodBlock):
    attacks: Names | None = Field(None, description="attack names; by default all")
    on: Literal["success", "all", "common-success"] = Field("success", description="which adversarial images")
    count: int | None = Field(None, ge=1, description="images for each model; by default all, or 4 if it is costly")
    observers: Names | None = Field(None, description="for probes that use other models: which; by default all")


class JobFile(Block):
    name: Name | None = Field(None, description="by default the file's stem")
    seed: int = Field(0, ge=0, lt=2**63, description="decides every random draw")
    repeats: Repeats = Field(1, description="runs of each attack on each image")
    images: ImagesBlock
    train_images: TrainImagesBlock | None = None
    models: list[ModelBlock] = Field(min_length=1)
    attacks: list[AttackBlock] = Field(min_length=1)
    defenses: list[DefenseBlock] = []
    probes: list[ProbeBlock] = []
