"""Trains in silence with a real framework: FRAMEWORK STEPS [CHECKPOINT]. Saves under ./saved."""

import logging
import sys
import warnings

import torch

DATA = [{"x": torch.full([4], index / 16)} for index in range(16)]


class Model(torch.nn.Linear):
    def __init__(self):
        super().__init__(4, 1)

    def forward(self, x):
        return {"loss": super().forward(x).square().mean()}


def trainer(steps, checkpoint):
    from transformers import PrinterCallback, Trainer, TrainingArguments

    arguments = TrainingArguments(
        "saved", max_steps=steps, per_device_train_batch_size=2, disable_tqdm=True, use_cpu=True
    )
    job = Trainer(Model(), arguments, train_dataset=DATA)
    job.remove_callback(PrinterCallback)
    job.train(resume_from_checkpoint=checkpoint)


def lightning(steps, checkpoint):
    from lightning import LightningModule, Trainer

    class Module(LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model()

        def training_step(self, batch):
            return self.model(**batch)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    job = Trainer(max_steps=steps, accelerator="cpu", barebones=True)
    job.fit(Module(), torch.utils.data.DataLoader(DATA, 2), ckpt_path=checkpoint)
    job.save_checkpoint("saved")


def set_up(steps, checkpoint):
    """Accelerate and DCP each touch a new optimizer's state, and neither is a resume."""
    from accelerate import Accelerator
    from torch.distributed.checkpoint import save
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

    model = Model()
    optimizer = torch.optim.Adam(model.parameters())
    Accelerator(cpu=True).prepare(model, optimizer)
    save(get_optimizer_state_dict(model, optimizer), checkpoint_id="saved")


if __name__ == "__main__":
    logging.disable()
    warnings.simplefilter("ignore")
    name, steps, checkpoint = [*sys.argv[1:], None][:3]
    globals()[name](int(steps), checkpoint)
