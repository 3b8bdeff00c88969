from kdtool.cli import main

main()
