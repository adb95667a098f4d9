"""The job that `trainmedic demo` watches: fp16 training of one weight, in plain Python.

Its data grow harder at update 200, and the scaled gradient no longer fits in 16 bits. With a
tolerance for overflows the loss scale does not fall, so every batch is skipped. The update count
stays on a multiple of the save interval, so each one also sets off a validation and a save.
"""

import argparse
import json
import random
import struct
import sys
import tempfile
import time
from contextlib import redirect_stdout
from pathlib import Path

UPDATES, SAVE_INTERVAL, HARDER_FROM, GIVE_UP_AFTER = 300, 100, 200, 5


def fits_in_fp16(value: float) -> bool:
    try:
        struct.pack("e", value)
    except OverflowError:
        return False
    return True


def train(tolerance: float, folder: Path) -> None:
    data = random.Random(0)
    weight, scale, updates, overflows = 0.0, 4096.0, 0, 0
    while updates < UPDATES and overflows < GIVE_UP_AFTER:
        target = 3.0 if updates < HARDER_FROM else 15.0
        error = weight - target + data.gauss(0, 0.1)
        if fits_in_fp16(2 * error * scale):
            weight -= 0.02 * error
            updates += 1
            if updates % 50 == 0:
                print(f"train | step {updates} | loss {error**2:.4f} | loss_scale {scale:g}")
        else:
            overflows += 1
            if overflows / (updates + overflows) >= tolerance:
                scale /= 2
            print(
                f"gradient overflow detected, skipping the batch, setting loss scale to: {scale:g}"
            )
        if updates % SAVE_INTERVAL == 0:
            print(f"valid | step {updates} | loss {(weight - target) ** 2:.4f}")
            (folder / f"checkpoint_{updates}.json").write_text(json.dumps({"weight": weight}))
            print(f"saved checkpoint_{updates}.json", flush=True)
            time.sleep(0.1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fp16-scale-tolerance", type=float, default=0.0)
    with tempfile.TemporaryDirectory() as scratch, redirect_stdout(sys.stderr):
        train(parser.parse_args().fp16_scale_tolerance, Path(scratch))
