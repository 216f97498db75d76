from mortise.cli.main import main

main()
