from toolway_cli.main import main

main()
