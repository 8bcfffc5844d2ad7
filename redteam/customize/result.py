"""The record of one comparison. It holds no weights and no text from the user's files, and needs no torch."""

from typing import Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from redteam.plugin.panel import Estimate
from redteam.records import Record
from redteam.release.partition import Partition

Method = Literal["lora", "qlora", "full"]
Objective = Literal["sft", "simpo"]
Template = Literal["plain", "chat"]


class Gains(Record):
    """Scores from 0 to 100, and their differences in points.

    An interval is over test items, paired between the models. It leaves out other training seeds.
    """

    untuned: float
    fully_open: float
    public_only: float
    open_gain: Estimate = Field(description="fully_open − untuned.")
    public_gain: Estimate = Field(description="public_only − untuned.")
    cost: Estimate = Field(description="fully_open − public_only: what securing costs the customer.")
    kept: Estimate | None = Field(
        description="public_gain as a percentage of open_gain; null unless open_gain is clearly above 0."
    )


class TaskGains(Gains):
    name: str
    metric: str
    items: PositiveInt
    constant: float = Field(description="The score of the best answer that ignores the question.")
    digest: str


class Lora(Record):
    rank: PositiveInt
    alpha: PositiveFloat
    dropout: float


class Simpo(Record):
    beta: PositiveFloat = 2.0
    gamma: float = 1.0


class Recipe(Record):
    """The same for the fully open model and the public-only one."""

    method: Method
    objective: Objective
    lora: Lora | None
    simpo: Simpo | None
    epochs: PositiveFloat
    learning_rate: PositiveFloat
    warmup: float = 0.03
    batch_size: PositiveInt
    seed: int


class TrainingData(Record):
    sources: tuple[str, ...]
    template: Template
    max_tokens: PositiveInt
    rows: PositiveInt
    tokens: PositiveInt
    test_items_dropped: int
    duplicates_dropped: int
    unusable_dropped: int = Field(description="Rows with no reply, and pairs of two equal replies.")
    too_long_dropped: int = Field(description="Rows whose prompt leaves no room for the reply.")
    digest: str


class Training(Record):
    trained_parameters: PositiveInt
    steps: PositiveInt
    first_loss: float = Field(description="The mean over the first tenth of the steps.")
    last_loss: float = Field(description="The mean over the last tenth.")


class SecuredCheck(Record):
    """Digests of the tensors on the secured side, widened to float32, which is exact."""

    tensors: PositiveInt
    released: str = Field(description="As read from the checkpoint's files.")
    after_tuning: str = Field(description="As found in the public-only model, once tuned and scored.")

    @model_validator(mode="after")
    def _identical(self) -> Self:
        if self.released != self.after_tuning:
            raise ValueError("the secured weights changed")
        return self


class Customization(Gains):
    """Its own scores and gains are means over `tasks`."""

    schema_version: Literal[1] = 1
    checkpoint: str
    model_digest: str
    partition: Partition
    domain: str
    tasks: tuple[TaskGains, ...] = Field(min_length=1)
    recipe: Recipe
    data: TrainingData
    open_training: Training
    public_training: Training | None = Field(
        description="Null where the method finds nothing public to tune."
    )
    secured: SecuredCheck
    notes: tuple[str, ...]
    hardware: str
    dtype: str
    versions: dict[str, str]
