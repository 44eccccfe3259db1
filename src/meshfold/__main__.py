from meshfold.cli import main

main()
