import transformers

from benchmarks import cli, stock
from benchmarks.stock.architectures import CASES
from benchmarks.stock.checkpoints import CHECKPOINTS, pretrained

transformers.logging.disable_progress_bar()
raise SystemExit(cli.main(stock.__doc__, {**cli.case_commands(CASES), "pretrained": (pretrained, CHECKPOINTS)}))
