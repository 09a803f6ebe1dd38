"""A process of test_fsdp.py. It trains each recipe under DDP, and under FSDP with a stop and a resume."""

import os
import signal
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
from torch.distributed.tensor import DTensor

from paracap.common import distributed
from paracap.common.errors import Stopped
from paracap.common.files import write_json
from paracap.config.loading import load_recipe
from paracap.reporting.hub.publisher import Publisher
from paracap.training.signals import SignalHandler
from paracap.training.trainer import CaptionTrainer
from run_captioning import run_recipe

training_step = CaptionTrainer.training_step


def run_training(recipe, name):
    with SignalHandler() as signals:
        overrides = {"output_dir": str(recipe.with_name(name))}
        run_recipe(load_recipe(str(recipe), overrides), signals, Publisher(signals))


def stop_in_fifth_update(trainer, *args):
    """Also record how much of the optimizer's state this process holds."""
    if trainer.state.global_step == 4:
        moments = [state["exp_avg"] for state in trainer.optimizer.state.values()]
        local_size = sum((x.to_local() if isinstance(x, DTensor) else x).numel() for x in moments)
        report = {"local_share": local_size / sum(x.numel() for x in moments)}
        report["unit_count"] = len(trainer.model.shards.units)
        write_json(Path(trainer.args.output_dir).with_name(f"shards-{distributed.get_rank()}.json"), report)
        os.kill(os.getpid(), signal.SIGTERM)
    return training_step(trainer, *args)


with distributed.join_process_group():
    for recipe in map(Path, sys.argv[1:]):
        with patch.dict(os.environ, ACCELERATE_USE_FSDP="false"):
            run_training(recipe, "ddp")
        with patch.object(CaptionTrainer, "training_step", stop_in_fifth_update), pytest.raises(Stopped):
            run_training(recipe, "fsdp")
        assert recipe.with_name("fsdp").joinpath("checkpoint-5").is_dir()
        run_training(recipe, "fsdp")
