from phenocourse.cli import main

main()
