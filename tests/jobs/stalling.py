"""Silent training loops, sick and healthy. Each goes on until its file, NAME.stop, exists.

The names given run side by side, each in a forked process with a rank of its own.
"""

import itertools
import os
import sys
import time

import torch


class Loop:
    def __init__(self, name):
        torch.manual_seed(0)
        self.name, self.model = name, torch.nn.Linear(4, 1)
        self.optimizer = torch.optim.Adam(self.model.parameters(), fused="fused" in name or None)
        self.onset = 0 if "first" in name else 20

    def rounds(self):
        """Whether each is in the odd stretch, which comes between two ordinary ones."""
        yield from itertools.repeat(False, self.onset)
        while not os.path.exists(f"{self.name}.stop"):
            time.sleep(0.05)
            yield True
        yield from itertools.repeat(False, 20)

    def loss(self):
        return self.model(torch.randn(8, 4)).square().mean()

    def save(self):
        if "saves" in self.name:
            torch.save({"model": self.model.state_dict()}, f"{self.name}.pt")


def skip(loop):
    for odd in loop.rounds():
        if "model" in loop.name:
            loop.model.zero_grad(set_to_none="zeroed" not in loop.name)
        elif "kept" not in loop.name or not odd:
            loop.optimizer.zero_grad()
        if odd:
            loop.save()
        if odd and "early" in loop.name:
            continue
        loop.loss().backward()
        if odd:
            continue
        loop.optimizer.step()


def scaler(loop):
    searching = "searching" in loop.name
    scaler = torch.amp.GradScaler("cpu", 2.0**120 if searching else 256, backoff_factor=0.5)
    if searching:
        scaler.set_backoff_factor(0.9)
    for odd in loop.rounds():
        loop.optimizer.zero_grad()
        scaler.scale(loop.loss()).backward()
        if odd:
            loop.model.bias.grad.fill_(torch.inf)
            loop.save()
        scaler.step(loop.optimizer)
        scaler.update(256.0 if "pinned" in loop.name or not odd else None)


def search(loop):
    """A framework's own scale, which takes its time to come down."""
    scale = 2.0**32
    for odd in loop.rounds():
        loop.optimizer.zero_grad()
        (loop.loss() * scale).backward()
        if odd and scale > 1:
            scale /= 2
            loop.save()
            time.sleep(0.25)
        else:
            loop.optimizer.step()


def nan(loop):
    for odd in loop.rounds():
        loop.optimizer.zero_grad()
        (loop.loss() + (torch.nan if odd else 0)).backward()
        loop.optimizer.step()


def accumulate(loop):
    for odd in loop.rounds():
        loop.loss().backward()
        if odd:
            loop.save()
            time.sleep(0.2)
        else:
            loop.optimizer.step()
            loop.optimizer.zero_grad()


def engine(loop):
    """Accumulates as DeepSpeed does: nothing near the call of backward says that it trains."""

    def backward():
        loop.loss().backward()

    for count in itertools.count(1):
        backward()
        time.sleep(0.07)
        if count % 70 == 0:
            loop.optimizer.step()
            loop.optimizer.zero_grad()
        if count >= 140 and os.path.exists(f"{loop.name}.stop"):
            return


def manual(loop):
    if "bare" in loop.name:
        del loop.optimizer
    for odd in loop.rounds():
        getattr(loop, "optimizer", loop.model).zero_grad()
        loop.loss().backward()
        loop.save()
        for weight in loop.model.parameters():
            weight.data -= 0.01 * weight.grad
        if not odd and "bare" not in loop.name:
            loop.optimizer.step()


def saliency_map(loop):
    loop.optimizer.zero_grad()
    loop.loss().backward()


def evaluation(loop):
    for odd in loop.rounds():
        if odd:
            saliency_map(loop)
            torch.save({"scores": torch.ones(1)}, f"{loop.name}.pt")
        else:
            loop.optimizer.zero_grad()
            loop.loss().backward()
            loop.optimizer.step()


if __name__ == "__main__":
    torch.optim.Adam([torch.ones(1)]).zero_grad()  # its slow imports, once for all
    for rank, name in enumerate(sys.argv[1:]):
        if not os.fork():
            os.environ["RANK"] = str(rank)
            globals()[name.split("-")[0]](Loop(name))
            sys.exit()
    for _ in sys.argv[1:]:
        assert os.wait()[1] == 0
