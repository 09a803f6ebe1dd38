"""The keys of `Seq2SeqTrainingArguments` that are not recipe fields. Each is translated or refused."""

from collections.abc import Callable, Mapping
from typing import Any

from paracap.common.errors import UserError

ALIASES: dict[str, Callable[[Any], dict[str, Any]]] = {
    "bf16": lambda value: {"precision": "bf16"} if value is True else {},
    "fp16": lambda value: {"precision": "fp16"} if value is True else {},
    "gradient_checkpointing": lambda value: {"activation_checkpointing": value},
    "gradient_checkpointing_kwargs": lambda value: {"activation_checkpointing_kwargs": value},
    "generation_num_beams": lambda value: {"num_beams": value},
    # It counts the decoder's start token.
    "generation_max_length": lambda value: {"max_new_tokens": value - 1 if type(value) is int else value},
    "eval_strategy": lambda value: {"eval_steps": None} if value == "epoch" else {},
    "save_strategy": lambda value: {"save_steps": None} if value == "epoch" else {},
}

# Why a value is refused, and for each key the values that describe what paracap does anyway.
ACCEPTED_VALUES: dict[str, dict[str, tuple[Any, ...]]] = {
    "it takes true or false": dict.fromkeys(["bf16", "fp16"], (True, False)),
    "DeepSpeed is not supported; fsdp shards the model": {"deepspeed": ()},
    "paracap chooses the FSDP units and Accelerate's settings itself": dict.fromkeys(
        ["fsdp_config", "parallelism_config", "accelerator_config"], ()
    ),
    "the launcher and CUDA_VISIBLE_DEVICES choose the devices, and processes wait three hours": {
        "use_cpu": (False,),
        "local_rank": (-1,),
        "ddp_backend": (),
        "ddp_timeout": (),
    },
    "packed batches bypass the modules that it patches or compiles": {
        "torch_compile": (False,),
        "use_liger_kernel": (False,),
        "use_cache": (False,),
        **dict.fromkeys(["torch_compile_backend", "torch_compile_mode", "liger_kernel_config"], ()),
        **dict.fromkeys(["neftune_noise_alpha", "optim_target_modules"], ()),
        "include_num_input_tokens_seen": (False, "no"),
        "debug": ("",),
    },
    "the loss is always the mean over the global batch, whose size is fixed": {
        "average_tokens_across_devices": (True,),
        "auto_find_batch_size": (False,),
    },
    "paracap's data loader reads every image once per epoch, on threads, in an order set by seed": {
        **dict.fromkeys(["dataloader_drop_last", "sortish_sampler", "ignore_data_skip"], (False,)),
        **dict.fromkeys(
            ["data_seed", "dataloader_prefetch_factor", "dataloader_multiprocessing_context"], ()
        ),
        **dict.fromkeys(["label_names", "length_column_name"], ()),
        **dict.fromkeys(["dataloader_pin_memory", "dataloader_in_order"], (True,)),
        **dict.fromkeys(["dataloader_persistent_workers", "remove_unused_columns"], (False,)),
        "train_sampling_strategy": ("random",),
    },
    "a run always trains, validates each epoch or eval_steps, and scores; see max_predict_samples": {
        **dict.fromkeys(["do_train", "do_eval", "do_predict"], (True,)),
        "eval_strategy": ("epoch", "steps"),
        "eval_delay": (0,),
        "eval_on_start": (False,),
    },
    "validation runs in the training precision and scores whole splits; see predict_with_generate": {
        **dict.fromkeys(["bf16_full_eval", "fp16_full_eval", "prediction_loss_only"], (False,)),
        **dict.fromkeys(["batch_eval_metrics", "eval_use_gather_object"], (False,)),
        "eval_do_concat_batches": (True,),
        "eval_accumulation_steps": (),
        "include_for_metrics": ([],),
    },
    "a run keeps its last, best and peak checkpoints, and exports the best by metric_for_best_model": {
        "save_strategy": ("epoch", "steps"),
        "load_best_model_at_end": (True,),
        "save_total_limit": (),
        "greater_is_better": (),
    },
    "a run saves its whole state once, also on SIGTERM, and the same command resumes it; see start_from": {
        **dict.fromkeys(["save_only_model", "save_on_each_node", "enable_jit_checkpoint"], (False,)),
        "restore_callback_states_from_checkpoint": (False,),
        "resume_from_checkpoint": (True,),
    },
    "a run shows its own progress bar, and stops on a loss that is not finite": {
        "disable_tqdm": (),
        "logging_nan_inf_filter": (False,),
    },
    "set the decoding keys, such as num_beams, in the recipe itself": {"generation_config": ()},
    "push_to_hub uses the token of `hf auth login` or HF_TOKEN, and its own schedule, on the main branch": {
        "hub_token": (),
        "hub_revision": ("main",),
        "hub_strategy": ("every_save",),
        "hub_always_push": (False,),
    },
}
_RULES = {key: (values, reason) for reason, group in ACCEPTED_VALUES.items() for key, values in group.items()}
TRAINER_KEYS = frozenset({*ALIASES, *_RULES, "gradient_accumulation_steps"})

# These cannot work in `CaptionTrainer` either. The other restrictions are those of a recipe's run.
_UNSUPPORTED_BY_TRAINER = (
    *("deepspeed", "parallelism_config", "torch_compile", "use_liger_kernel", "neftune_noise_alpha"),
    *("auto_find_batch_size", "batch_eval_metrics", "bf16_full_eval", "fp16_full_eval", "data_seed"),
    *("dataloader_drop_last", "save_only_model", "enable_jit_checkpoint"),
    "restore_callback_states_from_checkpoint",
)


def translate_trainer_arguments(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return `values` with recipe fields in place of aliases. Raise `UserError` for an unsupported value."""
    translated = {key: value for key, value in values.items() if key not in ALIASES and key not in _RULES}
    for key, value in values.items():
        if value is None:
            continue
        if key in _RULES and value not in _RULES[key][0]:
            raise _create_error(key)
        for field, new_value in ALIASES[key](value).items() if key in ALIASES else ():
            if translated.setdefault(field, new_value) != new_value:
                raise UserError(f"'{key}' sets '{field}' to {new_value}, which another key contradicts.")
    return translated


def check_trainer_arguments(values: Mapping[str, Any], precision: str) -> None:
    """Raise `UserError` for an argument that `CaptionTrainer` cannot apply to a model of this `precision`."""
    for key in _UNSUPPORTED_BY_TRAINER:
        if values[key]:
            raise _create_error(key)
    if values["label_smoothing_factor"]:
        raise UserError("The model computes the loss, so set 'label_smoothing_factor' in its recipe.")
    if values["push_to_hub"]:
        raise UserError("'push_to_hub' would upload all of output_dir. Use `paracap train --push_to_hub`.")
    if (values["bf16"], values["fp16"]) != (precision == "bf16", precision == "fp16"):
        raise UserError(f"'bf16' and 'fp16' must match the precision of the model's recipe, {precision}.")


def _create_error(key: str) -> UserError:
    values, reason = _RULES[key]
    accepted = " or ".join(str(value).lower() or "empty" for value in values)
    return UserError(f"'{key}' {f'must be {accepted}' if values else 'cannot be set'}: {reason}.")
