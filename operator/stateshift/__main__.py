from stateshift.cli.main import main

main()
