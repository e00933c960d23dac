from benchmarks import accuracy, cli

raise SystemExit(cli.main(accuracy.__doc__, cli.case_commands(accuracy.CASES)))
