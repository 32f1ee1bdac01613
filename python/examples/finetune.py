"""Fine-tunes a small language model from Hugging Face on text files, with DDP. It needs `transformers`.

usage: rankwise run -n 2 python finetune.py FILE...     (or torchrun --nproc-per-node 2)
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from transformers import AutoModelForCausalLM, AutoTokenizer

TOKENS, BATCH, HELD_OUT = 64, 2, 16


@torch.no_grad()
def evaluate(model: torch.nn.Module, rows: torch.Tensor) -> float:
    """The mean loss of `rows`, of which each rank takes a share."""
    model.eval()
    total = torch.zeros(())
    for row in rows[dist.get_rank() :: dist.get_world_size()]:
        total += model(row[None], labels=row[None]).loss
    dist.all_reduce(total)
    return total.item() / len(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on Hugging Face, or a folder")
    parser.add_argument("--steps", type=int, default=20, help="at most one pass over the text")
    parser.add_argument("--save", type=Path, help="a folder for the result")
    args = parser.parse_args()

    dist.init_process_group("rankwise")  # The only line that differs from a script for Gloo.
    torch.manual_seed(0)
    tokenizer, model = AutoTokenizer.from_pretrained(args.model), AutoModelForCausalLM.from_pretrained(args.model)
    text = "\n".join(file.read_text(encoding="utf-8") for file in args.files)
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
    if len(tokens) < 2 * HELD_OUT * TOKENS:
        parser.error(f"the files have {len(tokens)} tokens, but must have {2 * HELD_OUT * TOKENS}")
    rows = tokens.unfold(0, TOKENS, TOKENS)
    rows = rows[torch.randperm(len(rows))]
    held_out, samples = rows[:HELD_OUT], TensorDataset(rows[HELD_OUT:])

    before = evaluate(model, held_out)
    parallel = DistributedDataParallel(model, gradient_as_bucket_view=True).train()
    optimiser = torch.optim.AdamW(parallel.parameters(), 5e-5, fused=True)
    batches = DataLoader(samples, BATCH, sampler=DistributedSampler(samples))
    for _, (batch,) in zip(range(args.steps), batches):
        optimiser.zero_grad()
        parallel(batch, labels=batch).loss.backward()
        optimiser.step()
    after = evaluate(model, held_out)

    if dist.get_rank() == 0:
        print(f"held-out loss on {dist.get_world_size()} ranks: {before:.3f} before, {after:.3f} after")
        if args.save:
            model.save_pretrained(args.save)
            tokenizer.save_pretrained(args.save)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
