"""An estimate of a run's duration on a CPU, made from configs before any weights are downloaded."""

import logging
import timeit

import torch

from paracap.common import distributed
from paracap.training.plan import Plan

logger = logging.getLogger(__name__)

CPU_RECIPES = ("siglip2-paragraphs", "siglip2-large-distilgpt2")
MIN_WARNING_SECONDS = 3600
# A training step's FLOP/s over that of an fp32 matrix multiplication, measured with vit-gpt2 on a Xeon with
# AMX. The bf16 multiplication rate predicts it poorly, since element-wise operations then dominate.
RELATIVE_RATE = {"fp32": 0.7, "bf16": 1.2}


def warn_if_slow_on_cpu(plan: Plan) -> None:
    """Warn if training an encoder and a decoder end to end would take an hour or more on this CPU."""
    recipe = plan.recipe
    if distributed.get_device().type != "cpu" or recipe.start_from or recipe.freeze_encoder:
        return
    image_count = recipe.count_updates(len(plan.train)) * min(recipe.global_batch_size, len(plan.train))
    rate = RELATIVE_RATE[recipe.precision] * _measure_matmul_rate() * distributed.get_world_size()
    seconds = image_count * plan.count_flops_per_image() / rate
    if seconds >= MIN_WARNING_SECONDS:
        logger.warning(
            f"There is no GPU, and on this CPU {recipe.name} will train for about {seconds / 3600:,.0f} h. "
            f"--dry_run measures it. These paragraph recipes need no GPU: {', '.join(CPU_RECIPES)}."
        )


def _measure_matmul_rate(size: int = 768) -> float:
    matrix = torch.ones(size, size)
    return 2 * size**3 / min(timeit.repeat(lambda: matrix @ matrix, number=1, repeat=5))
