from passport.cli.main import main

main()
