from sideband.cli import main

main()
