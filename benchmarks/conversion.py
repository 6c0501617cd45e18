"""Time and peak memory of converting a full-size 2B model of random weights, each way, and of `--verify`.

    python -m benchmarks.conversion [--dtype bfloat16] [--folder DIR]

In float32 it needs 26 GB of disk, which is freed at the end, and `--verify` about 12 GB of memory.
"""

import argparse
import json
import tempfile
from pathlib import Path

from benchmarks.processes import EOV, call, measure


def write_random_model(folder, dtype):
    import jax
    import numpy as np
    from tokenizers import Tokenizer

    from eov_jax.model.initial import generator
    from eov_jax.model.network import weight_shapes
    from eov_jax.prompt.templates import learn_tokenizer
    from eov_jax.train.recipe import load_config
    from eov_jax.train.start import starting_model
    from eov_jax.weights.folder import Described, StoredModel, copy_model
    from eov_jax.weights.known import QWEN3_VL_2B
    from eov_jax.weights.store import Weights

    content = json.loads(learn_tokenizer("qwen3_vl", ["A made-up vocabulary."], 300).to_str())
    words, markers = content["model"]["vocab"], content["added_tokens"]
    words |= {f"word{token}": token for token in range(len(words), QWEN3_VL_2B.token_count - len(markers))}
    for token, marker in enumerate(markers, start=len(words)):
        marker["id"] = token
    stock = Described(QWEN3_VL_2B, Tokenizer.from_str(json.dumps(content)))
    config, tokenizer = starting_model(load_config("2b"), stock, list)

    def random(name, shape):
        spread = 3 * shape[0] ** -0.5 if name.endswith(".kernel") else 0.1
        values = generator(name, 0).random(shape, np.float32)
        return ((values - 0.5) * spread + name.endswith(".scale")).astype(dtype)

    class Random(Weights):
        def __init__(self):
            self.specs = {
                name: jax.ShapeDtypeStruct(shape, dtype) for name, shape in weight_shapes(config).items()
            }

        def read(self, names):
            return {name: random(name, self.specs[name].shape) for name in names}

    copy_model(StoredModel(folder, config, tokenizer, Random()), folder)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--folder", help="where to make the files; by default the temporary folder")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as name:
        ours, theirs, back = (Path(name).absolute() / part for part in ("ours", "theirs", "back"))
        call("conversion", "write_random_model", ours, options.dtype)
        for step, arguments in {
            "to torch": (ours, theirs, "--to=torch"),
            "to orbax": (theirs, back, "--to=orbax"),
            "verify": (back, theirs, "--to=torch", "--verify"),
        }.items():
            usage = measure(*EOV, "convert", *arguments)
            print(f"{usage.output}{step}: {usage.seconds:.0f} s, peak {usage.peak_gb:.1f} GB", flush=True)
        if len({json.loads((model / "eov.json").read_text())["fingerprint"] for model in (ours, back)}) > 1:
            raise SystemExit("the round trip changed the weights")


if __name__ == "__main__":
    main()
