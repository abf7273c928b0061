from advmint.cli import main

main()
