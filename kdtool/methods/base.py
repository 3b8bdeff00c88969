"""The interface of a distillation method. A method never calls the teacher and owns no loop."""

from collections.abc import Callable, Hashable, Set
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, NonNegativeFloat
from torch import Tensor, nn

from kdtool.config import BaseConfig
from kdtool.data.views import Crop
from kdtool.models.features import Stage
from kdtool.models.network import ModelOutputs, Network, Shapes

Losses = dict[str, Tensor]
Stages = Annotated[tuple[Stage, ...], Field(min_length=1)]


class MethodConfig(BaseConfig):
    weight: NonNegativeFloat = 1.0  # multiplies every term of the method


@dataclass(frozen=True)
class Setup:
    """What the builder offers a method while it is built."""

    student: Shapes
    teacher: Shapes  # empty without a teacher
    student_is_transformer: bool
    steps: int
    peer: Callable[[str, bool], Network]  # ("student", "teacher" or a timm name; pretrained) -> a new network
    student_copy: Callable[[], Network]
    teacher_embeddings: Callable[[int], Tensor]  # of at most that many random training images
    teacher_head: Callable[[], tuple[Tensor, Tensor]]  # the weight and bias from its embedding to its logits
    pixel_balance: float = 0.0  # for `functional.pixel_weights`

    @property
    def dense(self) -> bool:
        """Whether logits and embeddings have a grid, as in segmentation."""
        return len(self.student.get("logits", ())) > 1


@dataclass(frozen=True)
class Step:
    """One batch, as every network saw it. All tensors are float32."""

    student: ModelOutputs
    teacher: ModelOutputs
    targets: Tensor | None = None  # (B, classes); for an unlabelled image, the teacher's probabilities
    # For segmentation, `targets` is (B, H, W): each pixel's class, or 255.
    peers: list[ModelOutputs] = field(default_factory=list)  # one for each of the method's `peers`
    # Python numbers; for a `capturable` method, scalar tensors on the device.
    progress: Any = 1.0  # from 0 to 1 over the run
    epoch: Any = 0


@dataclass(frozen=True)
class Views:
    """Crops that replace the plain view. Signals come back crop after crop along the batch axis."""

    large: list[Crop]  # for every network
    small: list[Crop]  # for the student only
    small_share: float  # of the student's input size


class Method(nn.Module):
    Config: ClassVar[type[MethodConfig]] = MethodConfig
    needs_teacher: ClassVar[bool | None] = True  # None: uses one if it is given
    needs_labels: ClassVar[bool] = True  # False: the student becomes an embedding model
    segments: ClassVar[bool] = False  # whether it also takes logits and embeddings for each pixel
    # True: the hooks that get tensors neither read a value on the host nor keep state in Python, so the step
    # can be compiled and replayed as a CUDA graph. Their `progress` and `epoch` are then tensors.
    capturable: ClassVar[bool] = False
    precision: ClassVar[Literal["fp32", "int8"]] = "fp32"  # the one that the student is exported in

    needs: Set[str] = frozenset({"logits"})  # the teacher's signals, by the names in `Signals`
    taps: Set[str] = frozenset()  # the student's and the peers', beside logits and the embedding
    views: Views | None = None

    def __init__(self, config: Any, setup: Setup) -> None:
        super().__init__()
        self.config = config
        self.peers = nn.ModuleList()  # networks that the step runs on the student's images
        self.critic = nn.ModuleList()  # trained on `critic_loss` alone, by an optimizer of its own

    def select_phase(self, progress: float, epoch: int) -> Hashable:
        """Called on the host before each step. Set Python state here; a new return value recaptures the graph."""
        return None

    def forward(self, step: Step) -> Losses:
        raise NotImplementedError

    def critic_loss(self, step: Step) -> Tensor:
        raise NotImplementedError

    def perturb(self, pixels: Tensor) -> Tensor:
        """Change the images that the student sees. Positions must stay where the teacher sees them."""
        return pixels

    def amend(self, student: ModelOutputs) -> ModelOutputs:
        """Change the student's signals before any loss reads them. `product` has to do the same."""
        return student

    def around_student(self, progress: Any) -> AbstractContextManager[Any]:
        """The student's forward pass runs inside this."""
        return nullcontext()

    def after_step(self, student: Network, progress: Any) -> None:
        """Called after each update of the weights."""

    def product(self, student: Network) -> Network:
        """The network that is evaluated and exported."""
        return student

    def diagnose(self, means: dict[str, float]) -> str | None:
        """Given an epoch's mean terms, describe any failure. A term named `_x` is logged, not trained on."""
        return None
