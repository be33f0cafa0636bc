from akv.cli import main

raise SystemExit(main())
