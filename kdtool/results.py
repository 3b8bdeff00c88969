"""The result types that commands return and `--json` prints. Units: percent, points, milliseconds, bytes."""

from typing import Any

from pydantic import BaseModel, PositiveFloat


class Result(BaseModel):
    missed: list[str] = []  # one message per failed gate; if there is any, the exit code is 3
    notes: list[str] = []


class Operator(BaseModel):
    operator: str
    nodes: int
    ms: float  # total over all nodes, per inference
    slowest: str  # node name


class Timing(BaseModel):
    """The fields that a `--baseline` file must contain."""

    path: str
    p50_ms: float
    round_p50_ms: list[PositiveFloat] = []  # median of each round; the spread estimates the noise
    provider: str | None = None
    threads: int | None = None
    input_shape: list[int] | None = None
    cpu: str | None = None


class Latency(Timing):
    p90_ms: float
    p99_ms: float
    runs: int
    images_per_second: float
    load_ms: float
    peak_bytes: int | None  # increase in process memory from loading and inference; Linux only
    bytes: int
    params: int
    macs: int | None  # per image
    operators: list[Operator]
    nodes_on_cpu: int  # nodes that fell back from another provider to the CPU
    host: str | None


class Bench(Result):
    models: list[Latency]


class Evaluation(Result):
    model: str
    task: str = "classification"  # for "segmentation", `accuracy` and `per_class` are IoU
    classifier: str  # "head", "knn", "linear" or "none"
    accuracy: float | None  # None if only attention maps were computed
    images: int
    per_class: dict[str, float]
    pixel_accuracy: float | None = None  # segmentation only
    against: str | None = None
    against_accuracy: float | None = None
    drop: float | None = None


class ClassScore(BaseModel):
    prediction: str
    confidence: float


class Prediction(ClassScore):
    path: str
    top: list[ClassScore]
    mask: str | None = None  # segmentation only; `confidence` is then the class's fraction of the pixels


class Predictions(Result):
    model: str
    predictions: list[Prediction]


class QuantizationMetrics(BaseModel):
    """Metrics of a reduced-precision model, relative to its fp32 baseline."""

    images: int
    accuracy: float | None
    drop: float | None
    agreement: float
    expected_drop: float  # upper estimate of `drop` that requires no labels


class QuantizationResult(QuantizationMetrics):
    scheme: str
    passed: bool


class Fp32Baseline(BaseModel):
    accuracy: float | None
    bytes: int
    latency_ms: float


class Export(Result):
    path: str | None  # None if a gate failed, in which case no file is written
    bytes: int
    precision: str
    opset: int
    max_difference: float  # between ONNX Runtime's outputs and PyTorch's; in fp32 if there is a `scheme`
    images: int | None = None
    accuracy: float | None = None
    drop: float | None = None
    # The remaining fields are set for fp16 and int8 exports that were validated on images.
    scheme: str | None = None
    agreement: float | None = None
    expected_drop: float | None = None
    latency_ms: float | None = None
    fp32: Fp32Baseline | None = None
    tried: list[QuantizationResult] = []


class ModelMetrics(BaseModel):
    model: str
    size: int
    params: int
    accuracy: float | None = None
    bytes: int | None = None
    latency_ms: float | None = None
    taught_in: str | None = None  # teacher precision on training images; evaluation uses float32
    precision: str = "fp32"  # of the file that `accuracy`, `bytes` and `latency_ms` describe
    float_accuracy: float | None = None  # of an INT8 student's weights, with float arithmetic


class Candidate(BaseModel):
    model: str
    size: int
    latency_ms: float
    accuracy: float | None = None  # linear-probe agreement with the teacher; None if over the latency budget
    chosen: bool = False


class Control(BaseModel):
    accuracy: float
    gain: float  # student accuracy minus control accuracy
    margin: float  # 95% margin of error over validation images; excludes variance between seeds


class DatasetCounts(BaseModel):
    classes: int
    train: int
    val: int
    unlabelled: int


class Summary(Result):
    format: int
    out: str
    teacher: ModelMetrics | None
    student: ModelMetrics
    control: Control | None = None
    candidates: list[Candidate] = []  # of `--student auto`
    task: str = "classification"  # for "segmentation", every accuracy is the mean IoU
    classifier: str  # evaluation protocol: "head", or "knn" for an embedding model
    images: DatasetCounts
    device: str
    threads: int  # thread count of the latency measurements
    host: str | None = None  # SSH host of the latency measurements; None for the local machine
    seconds: float


class Confusion(BaseModel):
    label: str
    prediction: str
    count: int


class Thumbnail(BaseModel):
    name: str
    caption: str
    jpeg: str  # base64


class ErrorAnalysis(BaseModel):
    """Per-class results and examples for the HTML report; stored as details.json."""

    validation: str  # fingerprint of the validation images
    per_class: dict[str, dict[str, float]]  # by role, then by class
    confusions: list[Confusion] = []
    teacher_only: int | None = None  # count of images that only the teacher classifies correctly
    pictures: list[Thumbnail] = []


class Report(Result):
    path: str
    runs: list[Summary]


class RunEstimate(Result):
    """The result of `distill --dry-run`."""

    outline: Summary
    recipe: dict[str, Any]
    steps: int
    teacher_views: int  # count of views that are not cached yet
    teacher_cached: bool  # if False, the teacher runs at every step
    seconds: float  # teacher inference plus training
    cache_bytes: int
    run_bytes: int


class Alias(BaseModel):
    alias: str
    model: str
    size: int
    params: int
    macs: int


class Aliases(Result):
    models: list[Alias]
