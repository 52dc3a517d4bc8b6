"""The settings of the built-in loop and its data."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from runner.settings import OUR_MODELS, Count, Positive, Section, Text
from runner.tasks.interface import Arm


class Recipe(Section):
    steps: Annotated[Count, Field(le=10**8)]
    batch_size: Annotated[Count, Field(le=65536)]
    lr: Positive
    weight_decay: Annotated[float, Field(ge=0, allow_inf_nan=False)]
    crop: Annotated[Count, Field(le=8192)]
    flip: bool
    channels_last: bool | None
    tf32: bool
    deterministic: bool
    stream: Annotated[int, Field(ge=0)]
    ulp_noise: bool


class SyntheticData(Section):
    name: Literal["synthetic"]
    side: Annotated[Count, Field(ge=8)]
    train_items: Count
    test_items: Count


class FolderData(Section):
    name: Literal["folder"]
    root: Text
    images: Text | None
    masks: Text | None
    ignore_index: int | tuple[int, int, int] | None
    max_side: Annotated[Count, Field(ge=8)]
    side: Annotated[Count, Field(ge=8)]
    test_fraction: Annotated[float, Field(gt=0, lt=1)]


class LoopSettings(Section):
    segments: ClassVar[bool]
    """It labels the pixels of images, and not whole videos."""
    metric: ClassVar[str]

    size: str
    data: Annotated[SyntheticData | FolderData, Field(discriminator="name")]
    model: dict[str, Any]
    train: Recipe
    stack: Annotated[Count, Field(le=1024)]

    @staticmethod
    def of(arm: Arm) -> "LoopSettings":
        assert isinstance(arm.task, LoopSettings)
        return arm.task

    @property
    def users_model(self) -> bool:
        return not str(self.model.get("_target_")).startswith(OUR_MODELS)

    @property
    def network_settings(self) -> object:
        """All that decides a seed's initial weights."""
        return self.model, self.train.stream, self.train.ulp_noise
