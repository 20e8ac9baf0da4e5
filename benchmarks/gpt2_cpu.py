"""What the fine-tuning example prints, as a table."""

from example_results import run
from timing import print_table

if __name__ == "__main__":
    lines = run("finetune_gpt2").splitlines()[1:]
    rows = ([line[:10].strip(), *line[10:].split(maxsplit=2)] for line in lines)
    print_table("distilgpt2", ["Loss", "Seconds a step", "Peak MiB", "Losses"], rows)
