from stress.cli.main import main

raise SystemExit(main())
