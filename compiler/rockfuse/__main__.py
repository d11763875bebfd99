from rockfuse.cli.main import main

main()
