"""Settings for training, logging and publishing."""

from math import ceil
from typing import Any, Literal

from pydantic import Field, NonNegativeFloat

from paracap.config.decoding import MAX_SCALE
from paracap.config.evaluation import LeakageSettings
from paracap.config.settings import Settings

RewardName = Literal["cider", "paragraph_cider", "bleu", "syntax", "objects", "absent_objects", "image_match"]
SchedulerName = Literal[
    "linear",
    "cosine",
    "cosine_with_restarts",
    "cosine_with_min_lr",
    "polynomial",
    "constant",
    "constant_with_warmup",
    "inverse_sqrt",
    "warmup_stable_decay",
]
LogLevel = Literal["passive", "debug", "info", "warning", "error", "critical"]


class OptimizerSettings(Settings):
    """Keys that are passed to `TrainingArguments` unchanged, and affect the trained weights."""

    num_train_epochs: float = Field(default=10, gt=0)
    """Passes over the training images."""
    max_steps: int = Field(default=-1, ge=-1)
    """If above 0, the number of updates, in place of `num_train_epochs`."""
    learning_rate: float = Field(default=5e-5, ge=0)
    """The peak learning rate."""
    lr_scheduler_type: SchedulerName = "linear"
    """The learning rate schedule."""
    lr_scheduler_kwargs: dict[str, Any] | None = None
    """Arguments of the schedule, as in `{min_lr_rate: 0.1}`."""
    warmup_steps: float = Field(default=0, ge=0)
    """Updates of warm-up; below 1, a share of all updates."""
    optim: Literal["adamw_torch_fused", "adamw_torch", "adafactor", "sgd", "rmsprop"] = "adamw_torch_fused"
    """The optimizer."""
    optim_args: str | None = None
    """Arguments of the optimizer, as in `momentum=0.9`."""
    weight_decay: float = Field(default=0.0, ge=0)
    """Weight decay, on weight matrices only."""
    adam_beta1: float = Field(default=0.9, ge=0, lt=1)
    """Adam's first decay rate."""
    adam_beta2: float = Field(default=0.999, ge=0, lt=1)
    """Adam's second decay rate."""
    adam_epsilon: float = Field(default=1e-8, gt=0)
    """Adam's epsilon."""
    max_grad_norm: float = Field(default=1.0, ge=0)
    """Gradients are clipped to this norm; 0 is off."""
    seed: int = Field(default=42, ge=0, lt=2**32)
    """Seeds new weights, batch order, augmentation and dropout."""
    tf32: bool | None = None
    """Allow TF32 matrix multiplication on a GPU that has it."""


class TrainingSettings(OptimizerSettings):
    min_steps: int = Field(default=0, ge=0)
    """Add epochs until there are this many updates. Setting num_train_epochs or max_steps disables it."""
    global_batch_size: int = Field(default=32, gt=0)
    """Images in one update, each with all its texts; the same on any number of GPUs."""
    new_layers_learning_rate: float | None = Field(default=None, ge=0)
    """The peak rate for layers with no pretrained weights; by default `learning_rate`."""
    label_smoothing_factor: float = Field(default=0.0, ge=0, lt=1)
    """Label smoothing, in the training loss only."""
    patch_dropout: float = Field(default=0.0, ge=0, lt=1)
    """The share of an image's vectors that cross-entropy training leaves out. A prefix keeps them all."""
    feature_dropout: float = Field(default=0.0, ge=0, lt=1)
    """Dropout on the values in an image's vectors, in cross-entropy training."""
    token_dropout: float = Field(default=0.0, ge=0, lt=1)
    """The share of a text's earlier tokens that cross-entropy training hides from the decoder."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """Mixed precision. `auto` is bf16 where the device computes it natively, else fp16 on a GPU."""
    objective: Literal["cross-entropy", "self-critical"] = "cross-entropy"
    """What training optimises: the references' likelihood, or the `rewards` of sampled texts."""
    rewards: dict[RewardName, NonNegativeFloat] = Field(default={"cider": 1.0})
    """The weight of each self-critical reward, as in `{cider: 1.0, objects: 0.5}`."""
    kl_coef: float = Field(default=0.0, ge=0)
    """The weight of each sampled token's KL divergence from the starting model in the self-critical loss."""
    self_critical_samples: int = Field(default=5, gt=1)
    """Texts sampled for each image in self-critical training."""
    self_critical_temperature: float = Field(default=1.0, ge=1 / MAX_SCALE, le=MAX_SCALE)
    """The temperature of those samples. After label smoothing, many are nonsense unless it is below 1."""
    eval_steps: int | None = Field(default=None, gt=0)
    """Updates between validations; by default one epoch."""
    predict_with_generate: bool = True
    """Generate and score texts at each validation. False computes only the loss."""
    metric_for_best_model: Literal["cider", "bleu1", "bleu4", "rouge_l", "loss"] = "cider"
    """The validation metric that selects the checkpoint to keep."""
    early_stopping_patience: int | None = Field(default=None, gt=0)
    """Stop after this many validations with neither a better score nor a lower loss."""
    max_train_samples: int | None = Field(default=None, gt=0)
    """Use only the first N training images."""
    max_eval_samples: int | None = Field(default=None, gt=0)
    """Use only the first N validation images."""
    max_predict_samples: int | None = Field(default=None, ge=0)
    """Use only the first N test images; 0 leaves the test split unscored, for tuning."""
    max_unreadable_share: float = Field(default=0.05, ge=0, lt=1)
    """Stop when more than this share of a split's images, rounded up, cannot be read."""

    def count_updates_per_epoch(self, image_count: int) -> int:
        return ceil(image_count / self.global_batch_size)

    def count_epochs(self, image_count: int) -> float:
        return max(self.num_train_epochs, ceil(self.min_steps / self.count_updates_per_epoch(image_count)))

    def count_updates(self, image_count: int) -> int:
        if self.max_steps > 0:
            return self.max_steps
        return ceil(self.count_epochs(image_count) * self.count_updates_per_epoch(image_count))


class RuntimeSettings(Settings):
    """Keys that are passed to `TrainingArguments` unchanged, and affect only speed, memory and logging."""

    per_device_train_batch_size: int = Field(default=32, gt=0)
    """The maximum images on a device at once. Gradients accumulate up to `global_batch_size`."""
    per_device_eval_batch_size: int = Field(default=16, gt=0)
    """Images captioned at once in evaluation."""
    activation_checkpointing: bool = False
    """Recompute activations in the backward pass, for less memory."""
    activation_checkpointing_kwargs: dict[str, Any] | None = None
    """Its options, as in `{every_n_layers: 2}`."""
    fsdp: bool = False
    """On several processes, shard the weights, gradients and optimizer state."""
    ddp_find_unused_parameters: bool = False
    """Passed to DistributedDataParallel, as are the next three."""
    ddp_bucket_cap_mb: int | None = Field(default=None, gt=0)
    ddp_broadcast_buffers: bool | None = None
    ddp_static_graph: bool | None = None
    full_determinism: bool = False
    """Use torch's deterministic algorithms, which are slower."""
    torch_empty_cache_steps: int | None = Field(default=None, gt=0)
    """Updates between releases of cached GPU memory."""
    skip_memory_metrics: bool = True
    """False logs memory usage."""
    logging_steps: int = Field(default=10, gt=0)
    """Updates between entries in the loss curve."""
    logging_strategy: Literal["steps", "epoch", "no"] = "steps"
    """When the loss is logged, besides at each checkpoint."""
    logging_first_step: bool = False
    """Also log the first update."""
    log_level: LogLevel = "passive"
    """The verbosity of transformers in the first process."""
    log_level_replica: LogLevel = "warning"
    """The same in the other processes."""
    log_on_each_node: bool = True
    """`log_level` applies to the first process of each node."""


class TrackerSettings(Settings):
    """Keys for experiment trackers. A run's recipe.yaml does not record them."""

    report_to: list[str] = Field(default_factory=list)
    """Trackers for transformers to log to, such as tensorboard or wandb."""
    run_name: str | None = None
    """The run's name in a tracker; by default that of `output_dir`."""
    project: str = "huggingface"
    """Trackio's project. The next three are passed to it too."""
    trackio_space_id: str | None = None
    trackio_bucket_id: str | None = None
    trackio_static_space_id: str | None = None


class OperationSettings(TrackerSettings, RuntimeSettings, LeakageSettings):
    """Keys that do not change what a run computes, and so may change when it resumes."""

    output_dir: str | None = None
    """The run directory; by default runs/<recipe>-<data>."""
    dataloader_num_workers: int = Field(default=8, ge=0)
    """Threads that fetch and decode images, in each process; 0 is treated as 1."""
    save_steps: int | None = Field(default=None, gt=0)
    """Also save a checkpoint every N updates. One is saved at every validation."""
    save_minutes: float = Field(default=20, gt=0)
    """Also save a checkpoint when this long has passed since the last."""
    dry_run: bool = False
    """Try a few steps, estimate time, memory and disk, and write no run."""


class PublishingSettings(Settings):
    """Keys for the Hub. They are taken from the command line only, so that no recipe can upload."""

    push_to_hub: bool = False
    """Push checkpoints during training, then the final model and its card."""
    hub_model_id: str | None = None
    """The repository to push to; by default named for the run, under your account."""
    hub_private_repo: bool = True
    """False makes a new repository public."""
    hub_reveal_data: bool = False
    """For data that is not public, also push its name, sample outputs and its images' fingerprints."""
