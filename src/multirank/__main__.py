from multirank.cli import main

raise SystemExit(main())
