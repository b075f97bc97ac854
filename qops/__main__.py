from qops.cli import main

main()
