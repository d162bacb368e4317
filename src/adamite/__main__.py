from adamite.integrations.launcher import main

main()
