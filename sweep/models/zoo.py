"""The models that are known by name. ImageNet ones have the weights that the two papers used."""

from dataclasses import replace
from typing import Any

from sweep.errors import unknown
from sweep.images.pixels import Resize
from sweep.models import conversions
from sweep.models.architecture import Architecture, builder, timm_architecture
from sweep.models.downloads import HubFile, WebFile
from sweep.models.hugging_face import transformers_architecture

_PYTORCH = "https://download.pytorch.org/models"
_XCEPTION = "https://github.com/rwightman/pytorch-image-models/releases/download/v0.1-cadene/xception-43020ad28.pth"
_BAGNET = (
    "https://bitbucket.org/wielandbrendel/bag-of-feature-pretrained-models/raw/"
    "249e8fa82c0913623a807d9d35eeab9da7dcc2a8/bagnet16-105524de.pth.tar"
)
_STYLIZED = (
    "https://bitbucket.org/robert_geirhos/texture-vs-shape-pretrained-models/raw/"
    "6f41d2e86fc60566f78de64ecff35cc61eb6436f/resnet50_train_60_epochs-c8e5653e.pth.tar"
)
# What torchvision's `transform_input` makes of ImageNet's normalisation, and what Xception was trained on.
_PLUS_MINUS_ONE: dict[str, Any] = {"mean": (0.5, 0.5, 0.5), "std": (0.5, 0.5, 0.5)}
_FAMILIES = {
    "resnet": {18: 11_689_512, 34: 21_797_672, 50: 25_557_032, 101: 44_549_160, 152: 60_192_808},
    "vgg": {11: 132_863_336, 13: 133_047_848, 16: 138_357_544, 19: 143_667_240},
    "densenet": {121: 7_978_856, 161: 28_681_000, 169: 14_149_480, 201: 20_013_928},
}
_CONVERSIONS = {"vgg": conversions.from_timm_vgg, "densenet": conversions.from_old_densenet}


def _torchvision(name: str, family: str, depth: int, parameters: int, file: str = "", **options: Any) -> Architecture:
    """timm's `tv_in1k` files on the hub hold torchvision's IMAGENET1K_V1 weights."""
    source = WebFile(f"{_PYTORCH}/{file}.pth") if file else HubFile(f"timm/{name}.tv_in1k")
    build = builder(f"torchvision.models:{name}", classes_as="num_classes", **options)
    return Architecture(build, family, depth, source, parameters, convert=_CONVERSIONS.get(family))


def _inception(*facts: Any) -> Architecture:
    plain = _torchvision(*facts, aux_logits=False, init_weights=False)
    return replace(plain, convert=conversions.without_side_heads, **_PLUS_MINUS_ONE)


_IMAGENET: dict[str, Architecture] = {
    **{
        f"{family}{depth}": _torchvision(f"{family}{depth}", family, depth, parameters)
        for family, members in _FAMILIES.items()
        for depth, parameters in members.items()
    },
    "inception_v3": replace(
        _inception("inception_v3", "inception", 48, 23_834_568), size=(299, 299), resize=Resize(crop_pct=299 / 342)
    ),
    "xception": Architecture(
        builder("timm:create_model", "legacy_xception", classes_as="num_classes"),
        *("xception", 71, WebFile(_XCEPTION), 22_855_952),
        convert=conversions.from_pretrainedmodels,
        size=(299, 299),
        resize=Resize(crop_pct=0.8975, interpolation="bicubic"),
        **_PLUS_MINUS_ONE,
    ),
    "googlenet": _inception("googlenet", "googlenet", 22, 6_624_904, "googlenet-1378be20"),
    "mobilenet_v2": _torchvision("mobilenet_v2", "mobilenet", 53, 3_504_872, "mobilenet_v2-b0353104"),
    "shufflenet_v2": _torchvision("shufflenet_v2_x1_0", "shufflenet", 65, 2_278_604, "shufflenetv2_x1-5666bf0f80"),
    "mnasnet": _torchvision("mnasnet1_0", "mnasnet", 53, 4_383_312, "mnasnet1.0_top1_73.512-f206786ef8"),
    "bagnet17": Architecture(builder("sweep.models.bagnet:bagnet17"), "bagnet", 51, WebFile(_BAGNET), 16_213_032),
}
_IMAGENET["resnet50_sin"] = replace(_IMAGENET["resnet50"], source=WebFile(_STYLIZED))


def _cifar(dataset: str, build: Any, family: str | None, depth: int | None, **units: Any) -> Architecture:
    return Architecture(
        build, family, depth, dataset=dataset, classes=int(dataset[5:]), size=(32, 32), resize=Resize(), **units
    )


def _small_resnet(dataset: str, depth: int, **units: Any) -> Architecture:
    build = builder("sweep.models.cifar_resnet:small_resnet", depth, projection=dataset == "cifar100")
    return _cifar(dataset, build, "resnet", depth, **units)


def _paper_form(dataset: str, name: str) -> Architecture:
    original = _IMAGENET[name]
    function, *args = (original.family, name) if original.family in _FAMILIES else (name,)
    options: dict[str, Any] = {"dataset": dataset} if function in ("densenet", "googlenet", "mobilenet_v2") else {}
    build = builder(f"sweep.models.cifar_forms:{function}", *args, **options)
    units = {"mean": (0.4914, 0.4822, 0.4465), "std": (0.2023, 0.1994, 0.2010)}
    return _cifar(dataset, build, original.family, original.depth, **units)


ZOO: dict[str, Architecture] = {
    **_IMAGENET,
    **{f"cifar10/resnet{depth}": _small_resnet("cifar10", depth) for depth in (20, 32, 56)},
    "cifar100/resnet56": _small_resnet("cifar100", 56, mean=(0.5070, 0.4865, 0.4409), std=(0.2673, 0.2564, 0.2761)),
    **{
        f"{dataset}/{name}": _paper_form(dataset, name)
        for dataset in ("cifar10", "cifar100")
        for name in _IMAGENET
        if name not in ("mnasnet", "bagnet17", "resnet50_sin")
    },
}


def find_architecture(name: str) -> Architecture:
    if name.startswith("timm/"):
        return timm_architecture(name.removeprefix("timm/"))
    if name.startswith("hf/"):
        return transformers_architecture(name.removeprefix("hf/"))
    if name not in ZOO:
        raise unknown("model", name, [*ZOO, f"timm/{name}"] if _timm_has(name) else ZOO)
    return ZOO[name]


def _timm_has(name: str) -> bool:
    import timm

    return timm.is_model(name)
