"""Training `small` on real images with 8 questions each, here and in transformers.

    python -m benchmarks.training [RECORDS.jsonl] [--steps 3] [--peer-batches 3]

The records need given conversations in text; by default they are RSVQA's, from EOV_SAMPLE_DATA. transformers
trains our export, so both have the same model, with the encoder frozen. Both times include loading the data,
and leave out the first step. Ours includes the optimiser, and the peer's does not.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.processes import EOV, SAMPLE_DATA, call, measure

QUESTIONS = 8


def keep_questions(path, out):
    from eov_jax.data.records import Record, write_records
    from eov_jax.data.sources import open_source

    rich = [record for record in open_source(path) if len(record.conversations) >= QUESTIONS]
    write_records(out, (Record(media=r.media, conversations=r.conversations[:QUESTIONS]) for r in rich))


def train_in_transformers(folder, records, batches, precision):
    """Each question has its own copy of the image. Prints each batch's answers a second."""
    import torch
    from transformers import AutoModelForImageTextToText, AutoProcessor

    processor = AutoProcessor.from_pretrained(folder, trust_remote_code=True)
    model = AutoModelForImageTextToText.from_pretrained(folder, trust_remote_code=True, dtype=torch.float32)
    model.train().model.vision_model.requires_grad_(False)
    optimizer = torch.optim.AdamW([w for w in model.parameters() if w.requires_grad], 5e-5, fused=True)
    lines = [json.loads(line) for line in Path(records).read_text().splitlines()]
    rates = []
    for number in range(int(batches) + 1):
        start, chats = time.perf_counter(), []
        for line in lines[:QUESTIONS]:
            question, answer = line["conversations"][number % QUESTIONS]
            image = {"type": "image", "image": str(Path(records).parent / line["media"][0]["path"])}
            asked = {"role": "user", "content": [image, {"type": "text", "text": question["content"]}]}
            chats.append([asked, {"role": "assistant", "content": answer["content"]}])
        inputs = processor.apply_chat_template(chats, tokenize=True, return_dict=True)
        # Padding is on the left, so the answers are the last tokens, and only those get logits.
        prompts = processor.apply_chat_template([chat[:1] for chat in chats], add_generation_prompt=True)
        wholes = processor.apply_chat_template(chats)
        answers = [whole.removeprefix(prompt) for whole, prompt in zip(wholes, prompts, strict=True)]
        tails = processor.tokenizer(answers, add_special_tokens=False, padding=True, return_tensors="pt")
        targets = tails["input_ids"].masked_fill(tails["attention_mask"] == 0, -100)
        with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bfloat16"):
            logits = model(**inputs, use_cache=False, logits_to_keep=targets.shape[1] + 1).logits[:, :-1]
        torch.nn.functional.cross_entropy(logits.float().mT, targets).backward()
        rates.append(len(chats) / (time.perf_counter() - start))
        if number == 0:  # so that the optimiser's state counts in memory
            optimizer.step()
    print(json.dumps(rates[1:]))


def report(name, rates, usage):
    spread = f"{min(rates):.2f} to {max(rates):.2f}"
    print(f"{name:<24}{statistics.median(rates):>6.2f} answers/s ({spread}), peak {usage.peak_gb:.1f} GB")
    return statistics.median(rates), usage.peak_gb


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("records", nargs="?", type=Path)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--peer-batches", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        given, records = options.records or folder / "rsvqa.jsonl", folder / "records.jsonl"
        if not options.records:
            measure(
                *EOV, "data", "import", "rsvqa", SAMPLE_DATA / "rsvqa_lr", "--split=train", f"--out={given}"
            )
        call("training", "keep_questions", given.absolute(), records)
        steps = f"--set=stage1.steps={options.steps}", "--set=stage2.steps=0"
        usage = measure(*EOV, "train", "small", f"--workdir={folder / 'run'}", f"--data={records}", *steps)
        rows = map(json.loads, (folder / "run" / "metrics.jsonl").read_text().splitlines())
        ours = report(
            "eov_jax, float32", [row["answers_per_second"] for row in rows if "loss" in row][1:], usage
        )
        measure(*EOV, "convert", folder / "run", folder / "export", "--to=torch")
        peers = {}
        for precision in ("float32", "bfloat16"):
            arguments = folder / "export", records, options.peer_batches, precision
            usage = call("training", "train_in_transformers", *arguments)
            peers[precision] = report(f"transformers, {precision}", json.loads(usage.output), usage)
    for precision, (rate, memory) in peers.items():
        print(f"Against {precision}: {ours[0] / rate:.1f} x the speed, {ours[1] / memory:.2f} x the memory")
    sys.exit(ours[0] < 2 * peers["float32"][0] or ours[1] > peers["float32"][1])


if __name__ == "__main__":
    main()
