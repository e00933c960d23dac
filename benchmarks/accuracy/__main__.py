from benchmarks import accuracy, cli
from benchmarks.accuracy.harm import MODELS, harm

raise SystemExit(cli.main(accuracy.__doc__, {**cli.case_commands(accuracy.CASES), "harm": (harm, MODELS)}))
