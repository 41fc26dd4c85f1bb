"""Trains with Trainer, accelerate and Lightning, on Gloo and on this backend, and compares losses.

Each follows its recipe in docs/torch.md. Run it under torchrun on two ranks, with the ports that
follow MASTER_PORT free. `frameworks.py --download` fetches the model beforehand.
"""

import argparse
import multiprocessing
import os
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import lightning
import torch
import torch.distributed as dist
import training
from accelerate import Accelerator
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import comm_torch

MODEL = "distilbert/distilgpt2"
STEPS = 8
TOKENS = 32


def check_backend(backend: str) -> None:
    assert dist.get_backend() == backend, dist.get_backend()
    if backend == "comm":
        assert comm_torch.transport() == "ucx", comm_torch.transport()


def trainer(backend: str) -> list[float]:
    dist.init_process_group(backend)
    text = (Path(__file__).parents[1] / "LICENSE-APACHE").read_text()
    tokens = AutoTokenizer.from_pretrained(MODEL)(" ".join(text.split()[:600])).input_ids
    rows = torch.tensor(tokens[: 8 * TOKENS]).view(-1, TOKENS)
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            use_cpu=True,
            max_steps=STEPS,
            per_device_train_batch_size=2,
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
        )
        model = AutoModelForCausalLM.from_pretrained(MODEL)
        dataset = [{"input_ids": row, "labels": row} for row in rows]
        job = Trainer(model, arguments, train_dataset=dataset)
        job.train()
    check_backend(backend)
    assert isinstance(job.model_wrapped, torch.nn.parallel.DistributedDataParallel)
    return [entry["loss"] for entry in job.state.log_history if "loss" in entry]


def loader() -> DataLoader:
    generator = torch.Generator().manual_seed(0)
    return DataLoader(torch.randn(24, training.WIDTH, generator=generator), batch_size=12)


def accelerate(backend: str) -> list[float]:
    dist.init_process_group(backend)
    accelerator = Accelerator(cpu=True)
    model = training.blocks(2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
    model, optimizer, batches = accelerator.prepare(model, optimizer, loader())
    check_backend(backend)
    losses = []
    for _ in range(STEPS):
        for inputs in batches:
            optimizer.zero_grad()
            loss = mse_loss(model(inputs), inputs.flip(1))
            accelerator.backward(loss)
            optimizer.step()
            losses.append(accelerator.reduce(loss, "mean").item())
    return losses


class Module(lightning.LightningModule):
    def __init__(self, backend: str) -> None:
        super().__init__()
        self.backend = backend
        self.model = training.blocks(2)
        self.losses: list[float] = []

    def training_step(self, inputs: Tensor) -> Tensor:
        return mse_loss(self.model(inputs), inputs.flip(1))

    def validation_step(self, inputs: Tensor) -> None:
        check_backend(self.backend)
        loss = self.training_step(inputs)
        self.log("loss", loss, sync_dist=True)
        self.losses.append(self.all_gather(loss).sum().item())

    def configure_optimizers(self) -> Any:
        return torch.optim.SGD(self.parameters(), lr=0.3)


def with_lightning(backend: str) -> list[float]:
    module = Module(backend)
    job = lightning.Trainer(
        accelerator="cpu",
        strategy=DDPStrategy(process_group_backend=backend),
        devices=int(os.environ["LOCAL_WORLD_SIZE"]),
        num_nodes=int(os.environ["GROUP_WORLD_SIZE"]),
        max_epochs=STEPS,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    job.fit(module, loader(), loader())
    return module.losses


JOBS: dict[str, Callable[[str], list[float]]] = {
    "Trainer": trainer,
    "accelerate": accelerate,
    "Lightning": with_lightning,
}


def run(name: str, backend: str) -> list[float]:
    """Each job has new processes and a store of its own, since the frameworks keep global state."""
    os.environ["TORCHELASTIC_USE_AGENT_STORE"] = "False"
    os.environ["MASTER_PORT"] = str(int(os.environ["MASTER_PORT"]) + 1)
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        return process.submit(JOBS[name], backend).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--download", action="store_true")
    if parser.parse_args().download:
        AutoTokenizer.from_pretrained(MODEL)
        AutoModelForCausalLM.from_pretrained(MODEL)
        return
    for name in JOBS:
        theirs = run(name, "gloo")
        ours = run(name, "comm")
        assert len(ours) >= STEPS and ours[-1] < ours[0], (name, ours)
        assert ours == theirs, (name, ours, theirs)
        if os.environ["RANK"] == "0":
            print(f"ok      {name} has Gloo's {len(ours)} losses: {ours[0]:.4f} to {ours[-1]:.4f}")


if __name__ == "__main__":
    main()
