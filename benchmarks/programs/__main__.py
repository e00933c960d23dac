import transformers

from benchmarks import cli, programs
from benchmarks.programs import scoring
from benchmarks.programs.catalogue import PROGRAMS

transformers.logging.set_verbosity_error()
jobs = {job.__name__: (job, PROGRAMS) for job in (scoring.labels, scoring.diagnose)}
raise SystemExit(cli.main(programs.__doc__, jobs))
