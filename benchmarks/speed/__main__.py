from __future__ import annotations

import argparse
import os
import platform
import sys
from importlib.metadata import version

from benchmarks import speed

# glibc's trimming and its moving mmap threshold shift step times more than a monitor does. It reads these at start-up.
ALLOCATOR = {"MALLOC_TRIM_THRESHOLD_": str(2**32), "MALLOC_MMAP_THRESHOLD_": str(2**25)}


def main() -> int:
    if not ALLOCATOR.keys() <= os.environ.keys():
        os.execve(sys.executable, [sys.executable, "-m", speed.__name__, *sys.argv[1:]], {**ALLOCATOR, **os.environ})

    import torch

    from benchmarks.speed import growth, interfaces, overhead, preflight, runner
    from benchmarks.speed.lockstep import JobFailed
    from benchmarks.speed.results import Options, Result
    from benchmarks.speed.workloads import WORKLOADS

    functions = [overhead.peers, overhead.default, overhead.compiled, preflight.check, preflight.fix]
    functions += [preflight.scaling, growth.memory, growth.logs, growth.layers, interfaces.interfaces, runner.run]
    sections = {function.__name__: function for function in functions}

    parser = argparse.ArgumentParser(description=speed.__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"default: all of {', '.join(sections)}")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--model", action="append", choices=WORKLOADS, help="repeatable; replaces a section's models")
    parser.add_argument("--full", action="store_true", help="run all 20,000 compiled steps instead of projecting")
    args = parser.parse_args()
    if unknown := set(args.sections) - sections.keys():
        parser.error(f"no section named {', '.join(sorted(unknown))}; there are: {', '.join(sections)}")

    options = Options(args.device, tuple(args.model or ()), args.full)
    libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers"))
    print(
        f"{args.device}, {torch.get_num_threads()} of {os.cpu_count()} {platform.machine()} cores in use; {libraries}"
    )
    verdicts = []
    for name in args.sections or sections:
        print(f"\n{name}: {sections[name].__doc__}", flush=True)
        try:
            for result in sections[name](options):
                print(result, flush=True)
                verdicts.append(result.holds)
        except JobFailed as failure:
            print(Result("crashed", str(failure), "no crash", holds=False), flush=True)
            verdicts.append(False)
    print(f"\n{verdicts.count(True)} targets hold, {verdicts.count(False)} do not")
    return int(False in verdicts)


if __name__ == "__main__":
    raise SystemExit(main())
