"""Large logs in several styles, each with its cause on a known line in the middle."""

import random
from pathlib import Path

OOM = (
    "Traceback (most recent call last):\n"
    '  File "train.py", line 90, in <module>\n'
    "    loss.backward()\n"
    "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB.\n"
)


def plain(step, loss, rng):
    return f"step {step} loss {loss} lr 3.0e-04\n"


def trainer(step, loss, rng):
    bar = "█" * (step // 400_000 % 10)
    return (
        f"\r {step // 100_000 % 100:2}%|{bar:10}| {step}/99999999 [1:{step % 60:02}:07<9:12:40, "
        f"{rng.uniform(1, 3):.2f}it/s]\r{{'loss': {loss}, 'grad_norm': {rng.random()}, "
        f"'learning_rate': {rng.random() / 1e4}, 'epoch': {step / 1e6:.2f}}}\n"
    )


def megatron(step, loss, rng):
    line = (
        f"[default7]: [2026-03-01 10:{step // 60 % 60:02}:{step % 60:02}] iteration {step:8}/"
        f"99999999 | elapsed time per iteration (ms): {rng.uniform(900, 999):.1f} | global batch "
        f"size: 512 | lm loss: {loss} | loss scale: 1.0 | grad norm: {rng.random():.3f} | number "
        "of skipped iterations:   0 | number of nan iterations:   0 |\n"
    )
    saved = f"[default0]:  successfully saved checkpoint from iteration {step} to /ckpt\n"
    return line + saved * (step % 500 == 0)


def varied(step, loss, rng):
    """No two lines have the same shape, which is the reader's worst case."""
    name = "".join(rng.choices("ghijklmopqrsuvwxyz", k=12))
    return f"2026-03-01 10:00:00 INFO step={step} shard={name}.tar loss={loss} tokens/s=81234\n"


STYLES = {style.__name__: style for style in (plain, trainer, megatron, varied)}


def write(path: Path, style: str, cause: str, size: int) -> int:
    """Returns the number of the line that holds the cause."""
    rng, step, written, line, cause_line = random.Random(1), 0, 0, 1, 0
    with path.open("w", encoding="utf-8", newline="") as file:
        while written < size:
            if not cause_line and written >= size // 2:
                cause_line = line + (3 if cause == "gpu-oom" else 0)
                file.write(OOM * (cause == "gpu-oom"))
            diverged = cause_line and cause == "nonfinite-loss"
            text = "".join(
                STYLES[style](
                    step := step + 1, "nan" if diverged else f"{rng.uniform(1, 3):.4f}", rng
                )
                for _ in range(777)
            )
            file.write(text)
            written += len(text.encode())
            line += text.count("\n")
    return cause_line
